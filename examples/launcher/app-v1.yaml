bc_version: 1
model: ../model.pt2
requests: 2
compile:
  backend: eager
