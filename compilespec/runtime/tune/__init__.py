"""`tune`, which starts at `steps`, and `bisect`: each finds the operators that make a result wrong."""
