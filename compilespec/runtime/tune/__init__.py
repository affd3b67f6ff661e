"""Finds where a 16-bit type breaks a model, and the `keep_fp32` entries that repair it. Start at `steps`."""
