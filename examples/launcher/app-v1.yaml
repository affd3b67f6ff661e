bc_version: 1
model: ../model.pt2
requests: 2  # enough for a smoke test
compile:
  backend: eager
