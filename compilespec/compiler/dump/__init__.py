"""`dump`: a model as one file."""
