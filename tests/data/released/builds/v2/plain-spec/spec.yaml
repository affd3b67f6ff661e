bc_version: 1
backend: onnxruntime
tolerance: 0.0001
verify:
  every: 100
axes:
  batch:
    max: 16
profiles:
- name: one
  input_sets:
  - - {dtype: int64, shape: [1, 8]}
  replicas: 2
- name: many
  input_sets:
  - - {dtype: int64, shape: [batch, 8]}
model: .
