"""Time `dump` against a bare load and `torch.onnx.export`, as whole processes, and compare it with eager.

python benchmarks/dump.py [FOLDER] [--models NAME ...] [--rounds N]

FOLDER holds the archives that export_models.py makes.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

from compilespec.runtime.metrics import largest_error

BARE = "import sys, torch; torch.onnx.export(torch.export.load(sys.argv[1]), f=sys.argv[2], verbose=False)"


def seconds(command: list[str | Path]) -> tuple[float, float]:
    """By the clock, and on the processors. Other work on the machine disturbs the second less."""
    start = os.times()
    subprocess.run(command, check=True, capture_output=True)
    end = os.times()
    busy = end.children_user + end.children_system - start.children_user - start.children_system
    return end.elapsed - start.elapsed, busy


def errors(archive: Path, onnx_dump: Path, pt2_dump: Path) -> tuple[float, float]:
    """Of each dump, against the source program on its own sample inputs."""
    source = torch.export.load(archive)
    args, kwargs = source.example_inputs
    with torch.no_grad():
        expected = tree_leaves(source.module()(*args, **kwargs))
        reloaded = tree_leaves(torch.export.load(pt2_dump).module()(*args, **kwargs))
    onnx.checker.check_model(onnx_dump, full_check=True)
    session = onnxruntime.InferenceSession(onnx_dump)
    inputs = zip(session.get_inputs(), tree_leaves((args, kwargs)), strict=True)
    outputs = session.run(None, {port.name: tensor.numpy() for port, tensor in inputs})
    return largest_error(outputs, expected), largest_error(reloaded, expected)


def compare(archive: Path, scratch: Path, rounds: int) -> str:
    spec, onnx_dump, pt2_dump = scratch / "spec.yaml", scratch / "dump.onnx", scratch / "dump.pt2"
    program = Path(sys.executable).with_name("compilespec")
    spec.write_bytes(subprocess.run([program, "init", archive], capture_output=True, check=True).stdout)
    dump: list[str | Path] = [program, "dump", spec, "--model", archive, "-o"]
    commands = [
        [sys.executable, "-c", BARE, archive, scratch / "bare.onnx"],
        [*dump, onnx_dump],
        [*dump, pt2_dump],
    ]
    times = [[seconds(command) for command in commands] for _ in range(rounds)]
    (bare_clock, bare_busy), *ours = (
        [statistics.median(figures) for figures in zip(*runs, strict=True)]
        for runs in zip(*times, strict=True)
    )
    cells = [f"{bare_clock:.1f} s, CPU {bare_busy:.1f} s"]
    cells += [
        f"{clock / bare_clock:.2f}x, CPU {busy / bare_busy:.2f}x, error {error:.0e}"
        for (clock, busy), error in zip(ours, errors(archive, onnx_dump, pt2_dump), strict=True)
    ]
    return f"| {archive.stem} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description="Time dumps, and check them against eager.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent / ".models")
    parser.add_argument("--models", nargs="*", default=["minilm", "resnet50", "t5-small"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    archives = [arguments.folder / f"{name}.pt2" for name in arguments.models]
    if missing := [str(archive) for archive in archives if not archive.exists()]:
        parser.error(f"run benchmarks/export_models.py first, to make {', '.join(missing)}")

    print("| Model | Load and `torch.onnx.export` | `dump` to .onnx | `dump` to .pt2 |\n|---|---|---|---|")
    for archive in archives:
        with tempfile.TemporaryDirectory() as scratch:
            print(compare(archive, Path(scratch), arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
