"""Reads ONNX files without the onnx package, and without their weights. `file` is the place to start."""
