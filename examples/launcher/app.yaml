bc_version: 3
model: ../model.pt2
requests:
  count: 2
  timeout: 1m30s
passes:
  - kind: normalize
  - {kind: round, digits: 2}
compile:
  backend: eager
