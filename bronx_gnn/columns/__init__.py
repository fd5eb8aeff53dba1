"""Columns of any table: their types, and how each type becomes numbers."""
