"""A user's own graph, from an edge table and a node table."""
