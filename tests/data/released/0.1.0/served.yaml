backend: eager
replicas: 2
tolerance: 1e-2
precision:
  compute: float16
  keep_fp32: [aten::layer_norm]
fusion:
  blocklist: [aten::gelu, aten::conv2d]
  max_group_size: 64
profiles:
  - name: single
    input_sets:
      - [{name: input_ids, dtype: int64, shape: [1, 8]}]
    precision: {clip: true}
    backend_options: {}
  - input_sets:
      - [{name: input_ids, dtype: int64, shape: [batch, 8]}]
    replicas: 1
glow:
  dump_glow_dag: true
