"""Cutting a graph into parts, and writing and reading their Parquet shards."""
