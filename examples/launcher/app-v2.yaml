bc_version: 2
model: ../model.pt2
requests:
  count: 2
  timeout_ms: 90000  # the first call is slow
passes:
  - normalize
  # Keeps the responses short.
  - round
compile:
  backend: eager
