"""`build`: a model as a folder to serve."""
