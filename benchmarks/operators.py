"""torch's own operator samples, or with --onnx the cases of ONNX, through each backend: which come out right?

    python benchmarks/operators.py [--onnx] [--backends NAME ...] [--operators NAME ...] [-o OUT.jsonl]

Needs the `dev` extra. Each operator runs in a forked process, so that a crash or a hang is one verdict.
"""

import argparse
import collections
import dataclasses
import gc
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

os.environ.update(
    ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", CI="true", OMP_NUM_THREADS="1"
)  # before any library reads them
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from compilespec import CompileSpec
from support import onnx_cases
from support.operators import DTYPES, Verdict, judge, operators
from support.quick_torch import skip_repeated_work

PATIENCE = 120  # seconds, for one operator and type


def judge_case(name: str, backends: list[str]) -> list[Verdict]:
    with tempfile.TemporaryDirectory() as folder:
        found = {each: onnx_cases.judge(name, Path(folder), CompileSpec(backend=each)) for each in backends}
    return [Verdict(name, "onnx", backend, 0, *verdict) for backend, verdict in found.items() if verdict]


def in_child(name: str, dtype: str, backends: list[str]) -> list[Verdict]:
    receiving, sending = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sending.send(
            judge_case(name, backends) if dtype == "onnx" else judge(name, dtype, backends)
        )
    )
    child.start()
    sending.close()
    try:
        if receiving.poll(PATIENCE):
            return receiving.recv()
    except EOFError:
        pass
    finally:
        child.kill()
        child.join()
    if backends[1:]:
        return [each for backend in backends for each in in_child(name, dtype, [backend])]
    return [Verdict(name, dtype, backends[0], 0, "crashed", f"exit status {child.exitcode}")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["onnxruntime", "openvino"])
    parser.add_argument("--onnx", action="store_true")
    parser.add_argument("--operators", nargs="+", metavar="NAME")
    parser.add_argument("--every", type=int, default=1, help="take one operator in so many")
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("-o", "--output", default=os.devnull, help="every verdict, as JSON lines")
    args = parser.parse_args()
    counts: dict[str, collections.Counter[str]] = {
        backend: collections.Counter() for backend in args.backends
    }
    with tempfile.TemporaryDirectory() as cache, Path(args.output).open("w", buffering=1) as output:
        os.environ["COMPILESPEC_CACHE_DIR"] = cache
        skip_repeated_work()
        # An exporter is slow to start, and children inherit it. OpenVINO's threads would not survive a fork.
        judge("abs", "float32", ["onnxruntime" if each == "openvino" else each for each in args.backends])
        gc.freeze()
        names, dtypes = (onnx_cases.cases(), ["onnx"]) if args.onnx else (operators(), DTYPES)
        for name in list(args.operators or names)[args.start :: args.every]:
            for found in (each for dtype in dtypes for each in in_child(name, dtype, args.backends)):
                counts[found.backend][found.verdict] += 1
                print(json.dumps(dataclasses.asdict(found)), file=output)
                if found.verdict in ("wrong", "crashed"):
                    print(*dataclasses.astuple(found), flush=True)
    for backend, count in counts.items():
        print(
            backend,
            *(f"{verdict}: {n} ({n / count.total():.1%})" for verdict, n in count.most_common()),
            sep=", ",
        )


if __name__ == "__main__":
    main()
