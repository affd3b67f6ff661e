"""Launching: builds each job into the cache, a stage at a time, and hands that to a Runner.

A stage's key is its input's key, its tools' versions and the settings that it reads. Everything is made on
demand, so when the cache has all that a backend asks for, the model is never loaded.
"""
