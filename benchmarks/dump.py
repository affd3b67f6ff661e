"""Time `dump` against a bare load and `torch.onnx.export`, as whole processes, and compare it with eager.

python benchmarks/dump.py [--folder FOLDER] [--models NAME ...]
"""

import statistics
from pathlib import Path

from harness import command, command_line, print_table, timed

# isort: split
import onnx
import onnxruntime
import torch
from export_models import DEFAULT_MODELS, archive
from torch.utils._pytree import tree_leaves

from compilespec.accuracy.metrics import largest_error

ROUNDS = 3
BARE = "import sys, torch; torch.onnx.export(torch.export.load(sys.argv[1]), f=sys.argv[2], verbose=False)"


def errors(model: Path, onnx_dump: Path, pt2_dump: Path) -> tuple[float, float]:
    """Of each dump, against the source program on its own sample inputs."""
    source = torch.export.load(model)
    args, kwargs = source.example_inputs
    with torch.no_grad():
        expected = tree_leaves(source.module()(*args, **kwargs))
        reloaded = tree_leaves(torch.export.load(pt2_dump).module()(*args, **kwargs))
    onnx.checker.check_model(onnx_dump, full_check=True)
    session = onnxruntime.InferenceSession(onnx_dump)
    inputs = zip(session.get_inputs(), tree_leaves((args, kwargs)), strict=True)
    outputs = session.run(None, {port.name: tensor.numpy() for port, tensor in inputs})
    return largest_error(outputs, expected), largest_error(reloaded, expected)


def measure(name, folder, scratch):
    model, dumps = archive(name, folder), [scratch / "dump.onnx", scratch / "dump.pt2"]
    (spec := scratch / "spec.yaml").write_text(command("init", model)[0])

    def one_round():
        bare = timed("-c", BARE, model, scratch / "bare.onnx")
        return [
            each[1] for each in (bare, *(command("dump", spec, "--model", model, "-o", to) for to in dumps))
        ]

    bare, *ours = map(statistics.median, zip(*(one_round() for _ in range(ROUNDS)), strict=True))
    pairs = zip(ours, errors(model, *dumps), strict=True)
    yield [name, f"{bare:.1f} s", *(f"{seconds / bare:.2f} | {error:.0e}" for seconds, error in pairs)]


def main():
    given = command_line(__doc__, DEFAULT_MODELS).parse_args()
    cases = ((name, given.folder) for name in given.models)
    print_table(["Model", "Peer", "To `.onnx`", "Error", "To `.pt2`", "Error"], cases, measure)


if __name__ == "__main__":
    main()
