bc_version: 1
backend: onnxruntime
tolerance: 0.0001
profiles:
- input_sets:
  - - {name: input_ids, dtype: int64, shape: [1, 8]}
  - - {name: input_ids, dtype: int64, shape: [batch, 8]}
model: .
