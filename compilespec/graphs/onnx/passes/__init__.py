"""Passes that make an ONNX graph faster, or mend it. `pipeline.py` puts them in order."""
