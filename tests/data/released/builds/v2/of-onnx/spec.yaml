bc_version: 1
backend: onnxruntime
tolerance: 0.0001
verify:
  every: 100
model: .
