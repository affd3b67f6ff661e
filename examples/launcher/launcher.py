"""A launcher with settings of its own. Try: python launcher.py --spec app.yaml --requests.count 5"""

import argparse
import hmac
import sys
import time

import numpy as np
from settings import App, Normalize, Round

import compilespec


def apply(step: Normalize | Round, vectors: np.ndarray) -> np.ndarray:
    if isinstance(step, Round):
        return vectors.round(step.digits)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def serve(app: App) -> None:
    runner = compilespec.launch(app.compile, app.model)
    for number in range(app.requests.count):
        start = time.monotonic()
        result = runner(np.full((app.requests.batch_size, 8), number % 64, dtype=np.int64))
        for step in app.passes:
            result = apply(step, result)
        words = [f"request {number}: {result.shape}"]
        if app.signing_key is not None:
            key = app.signing_key.get_secret_value().encode()
            words.append(f"signed {hmac.digest(key, result.tobytes(), 'sha256').hex()[:8]}")
        if time.monotonic() - start > app.requests.timeout.total_seconds():
            words.append("late")
        print(*words, sep=", ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    compilespec.add_arguments(parser, cls=App)
    args = parser.parse_args()
    try:
        serve(compilespec.load(args.spec, cls=App, overrides=args.overrides, env_prefix="APP"))
    except compilespec.SpecError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
