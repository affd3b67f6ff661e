bc_version: 1
backend: openvino
tolerance: 0.0001
model: .
