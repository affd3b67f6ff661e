"""A model's inputs and their sizes, and how a spec's input sets fit them."""
