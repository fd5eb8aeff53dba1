"""The evidence that two nodes belong together, with any edge between them left out."""
