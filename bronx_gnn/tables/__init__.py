"""From files and data frames to cells, ids and edges."""
