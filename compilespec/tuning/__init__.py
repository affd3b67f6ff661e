"""Loops over specs and batches: `evaluate`, `tune`, `bisect`, `bench` and `search`."""
