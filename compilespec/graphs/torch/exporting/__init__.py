"""From a program to ONNX, around what the exporter and the backends get wrong."""
