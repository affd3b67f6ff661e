bc_version: 1
backend: onnxruntime
backend_options:
  providers: [CPUExecutionProvider]
tolerance: 2e-2
metric: cosine
quantization:
  weights: int8
  activations: dynamic
  reduce_range: true
  keep_float: [onnx::Gather, {module: head}]
profiles:
  - name: decode
    input_sets:
      - - {name: input_ids, dtype: int64, shape: [1, 1]}
        - {name: "past_*", dtype: float32, shape: [1, past, 4]}
    quantization: {activations: float}
