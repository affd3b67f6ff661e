"""An ONNX model with one product that int8 ruins, as most of its input's channels are huge."""

import numpy as np

from support.onnx_models import floats, parsed, saved


def with_outlier(folder, width=64, batches=4):
    """Its file, and those of some batches."""
    weights = {
        name: floats(width, width, seed=seed) / np.float32(width**0.5) for seed, name in enumerate("abc")
    }
    gain = np.where(np.arange(width) % 4, 300, 1).astype(np.float32)
    weights["b"] /= gain[:, None]
    text = f"""net (float[batch, {width}] x) => (float[batch, {width}] y) {{
        ["/first/MatMul"] h = MatMul(x, a)
        ["/gain/Mul"] g = Mul(h, gain)
        ["/fragile/MatMul"] f = MatMul(g, b)
        ["/last/MatMul"] y = MatMul(f, c)
    }}"""
    files = [folder / f"{seed}.npz" for seed in range(batches)]
    for seed, file in enumerate(files):
        np.savez(file, x=floats(16, width, seed=10 + seed))
    return saved(folder / "outlier.onnx", parsed(text, gain=gain, **weights)), files
