bc_version: 1
backend: onnxruntime
tolerance: 0.0001
fusion:
  blocklist:
  - {op: 'onnx::Gelu', module: layers.0}
model: .
