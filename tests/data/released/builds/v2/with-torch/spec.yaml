bc_version: 1
backend: eager
tolerance: 0.0001
verify:
  every: 100
padding:
  mask: input_ids
model: .
