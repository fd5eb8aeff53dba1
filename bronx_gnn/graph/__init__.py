"""Records of a whole graph, and of the piece of it that a worker holds."""
