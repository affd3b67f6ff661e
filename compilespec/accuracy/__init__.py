"""Compares results with the reference's: samples, metrics, the evaluator and holding out. NumPy only."""
