"""`--database`: from tables with keys to the node and edge tables that the reader takes."""
