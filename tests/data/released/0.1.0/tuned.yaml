# The overflowing example, in float16.
backend: eager
tolerance: 1e-2
precision:
  compute: float16  # as the GPU would
  keep_fp32:
  # overflow: pow_3 (aten::pow in norm) reaches 8e+06
  # overflow.py:15: variance = x.pow(2).mean(-1, keepdim=True)
  - {module_class: RMSNorm}
