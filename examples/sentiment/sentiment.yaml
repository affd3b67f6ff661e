backend: onnxruntime
quantization:
  weights: int8
  activations: dynamic
tolerance: 0.05
