"""A Model from a file, with a reader for each format. `opening` is the place to start."""
