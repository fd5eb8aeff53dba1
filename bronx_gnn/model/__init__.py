"""BRONX as a network, and as a Pyro model and guide."""
