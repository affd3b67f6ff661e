bc_version: 1
backend: onnxruntime
tolerance: 0.05
quantization:
  weights: int8
  reduce_range: true
model: .
