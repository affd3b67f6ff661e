bc_version: 1
backend: eager
precision:
  compute: float16
model: .
