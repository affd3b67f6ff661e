backend: onnxruntime
quantization:
  weights: int8
  activations: dynamic
padding:
  mask: attention_mask
