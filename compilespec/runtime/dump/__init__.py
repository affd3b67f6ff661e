"""Writes a traced model as a static, device-neutral file. `steps` is the place to start."""
