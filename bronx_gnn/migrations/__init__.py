"""Upgrades of what earlier releases stored. The loaders call them, and no other module knows of an old version."""
