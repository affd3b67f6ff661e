backend: onnxruntime
fusion:
  blocklist:
    - {module: layers.*.mpl}
