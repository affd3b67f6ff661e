# overflow.pt2 returns zeros with this spec, until `compilespec tune` has repaired it.
backend: eager
tolerance: 1e-2
precision:
  compute: float16
