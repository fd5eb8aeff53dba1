"""The training loop and the graphs that it is fed."""
