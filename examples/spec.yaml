# yaml-language-server: $schema=../schemas/spec.schema.json
bc_version: 1
backend: onnxruntime
backend_options:
  intra_op_num_threads: 2
tolerance: 1e-4
fusion:
  blocklist:
    - aten::gelu
profiles:
  - name: any-batch
    input_sets:
      - [{name: input_ids, dtype: int64, shape: [batch, 8]}]
