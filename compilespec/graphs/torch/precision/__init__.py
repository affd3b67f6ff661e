"""Float16 and bfloat16 for a program: `casting` converts it, and `statistics` finds what would overflow."""
