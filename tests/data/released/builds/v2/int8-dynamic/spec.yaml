bc_version: 1
backend: onnxruntime
tolerance: 0.05
verify:
  outputs: [output_0]
  every: 100
quantization:
  weights: int8
  activations: dynamic
  reduce_range: true
model: .
