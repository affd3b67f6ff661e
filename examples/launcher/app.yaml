bc_version: 2
model: ../model.pt2
requests:
  count: 2
compile:
  backend: eager
