"""The commands, for a notebook. `docs/python.md` is their manual."""
