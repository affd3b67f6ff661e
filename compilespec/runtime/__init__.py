"""Launching, precision rewriting, the cache, dumps and tuning. Heavy libraries load only when used."""
