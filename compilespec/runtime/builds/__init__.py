"""Builds: what a Runner serves, made on demand in the cache, or stored in a folder to ship.

A stage's key is its input's key, its tools' versions and the settings that it reads. When the cache has all
that a backend asks for, the model is never loaded.
"""
