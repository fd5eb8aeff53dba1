"""Every source of a whole graph."""
