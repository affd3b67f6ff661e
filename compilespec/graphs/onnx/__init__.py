"""ONNX graphs. Nothing here imports torch."""
