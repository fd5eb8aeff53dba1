"""Settings: what they are, and how the user's sources of them combine."""
