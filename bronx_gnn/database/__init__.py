"""From a user's tables to a graph: `open_database`, `infer_schema`, `read` and `graphs_of`."""
