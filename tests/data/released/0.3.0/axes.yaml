bc_version: 1
backend: onnxruntime
tolerance: 1e-2
verify:
  outputs: [logits, "hidden_*"]
  every: 1000
padding:
  mask: attention_mask
  skip: true
axes:
  batch: {min: 1, typical: 8, max: 64}
profiles:
  - name: short
    axes:
      batch: {max: 4}
    input_sets:
      - [{name: "*", dtype: int64, shape: [batch, 32]}]
