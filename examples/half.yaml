# The same model in float16, on plain PyTorch.
extends: spec.yaml
backend: eager
backend_options: null
tolerance: 1e-2
precision:
  compute: float16
  keep_fp32:
    - aten::layer_norm
    - {op: aten::softmax, module: layers.*.attention}
