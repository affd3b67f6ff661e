bc_version: 1
backend: onnxruntime
tolerance: 0.0001
fusion:
  blocklist:
  - {op: 'aten::gelu', module: layers.0}
model: .
