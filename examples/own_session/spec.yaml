backend: onnxruntime
model: ../model.onnx
backend_options:
  intra_op_num_threads: 1
  graph_optimization_level: ORT_ENABLE_EXTENDED
  session.intra_op.allow_spinning: false
replicas: 4
