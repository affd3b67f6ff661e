backend: onnxruntime
quantization:
  weights: int8
  activations: dynamic
  reduce_range: true
padding:
  mask: attention_mask
