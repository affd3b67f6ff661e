bc_version: 1
extends: base.json
backend: onnxruntime
backend_options: {intra_op_num_threads: 2, nested: {list: [1, 2.5, "no", true]}}
devices: [cpu, CUDA:1]
replicas: 2
lazy: yes
tolerance: 1e-2
precision:
  compute: fp16
  keep_io_types: false
  clip: true
  keep_fp32:
    - torch.ops.aten.layer_norm
    - {module: "encoder.block.*.DenseReluDense.wo"}
    - {op: aten::add.Tensor, module_class: T5LayerFF}
    - {node: "mul_*"}
fusion:
  blocklist: [aten.gelu]
  max_group_size: 9
  start_index: 1
  end_index: 90
profiles:
  - name: short
    input_sets:
      - [{name: input_ids, dtype: long, shape: [batch, 32]}]
      - [{dtype: quint8, shape: [], scale: 0.5, offset: 128}]
    precision: {compute: float32, keep_io_types: true, clip: false, keep_fp32: []}
    devices: [any]
    replicas: 1
    backend_options: {}
    glow: {dump_glow_dag: false}
glow:
  dump_glow_dag: true
