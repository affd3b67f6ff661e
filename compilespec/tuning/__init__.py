"""Loops over specs: `tune`, `bisect`, `bench` and `search`."""
