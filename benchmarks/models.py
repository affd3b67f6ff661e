"""Time `validate` as whole processes, against the framework's loader and on a folder, and planning by size.

python benchmarks/models.py [--folder FOLDER] [--models FILE ...] [--repository FILE ...]

FOLDER holds the files that export_models.py makes. Linux only, for the peak memory.
"""

import argparse
import compileall
import gc
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import DEFAULT_FOLDER

import compilespec
from compilespec.model.checks import check_model
from compilespec.model.graph import Argument, Graph, Model, Node, Ref
from compilespec.model.plan import make_plan
from compilespec.spec.sections import Fusion

ROUNDS, SPECS = 7, 100
PROGRAM = str(Path(sys.executable).with_name("compilespec"))
# By suffix: the peer's script, and an op to block.
FORMATS = {
    ".pt2": ("import sys, torch; torch.export.load(sys.argv[1])", "aten::linear"),
    ".onnx": ("import sys, onnx; onnx.load(sys.argv[1])", "onnx::MatMul"),
}


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds and peak MiB of one process."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def starter(archive: Path) -> str:
    return subprocess.run([PROGRAM, "init", archive], capture_output=True, text=True, check=True).stdout


def compare_with_loader(archive: Path, scratch: Path) -> str:
    spec = scratch / "spec.yaml"
    peer, op = FORMATS[archive.suffix]
    spec.write_text(f"{starter(archive)}fusion: {{blocklist: [{op}]}}\n")
    validate = [PROGRAM, "validate", str(spec), "--model", str(archive)]
    commands = [
        [sys.executable, "-c", peer, str(archive)],
        validate,
        [*validate, "--set", "precision.compute=float16"],
    ]
    rounds = [[measure(command) for command in commands] for _ in range(ROUNDS)]
    medians = [map(statistics.median, zip(*runs, strict=True)) for runs in zip(*rounds, strict=True)]
    (peer_time, peer_memory), *ours = medians
    cells = [f"{peer_time:.2f} s, {peer_memory:.0f} MiB"]
    cells += [
        f"{seconds:.2f} s ({peer_time / seconds:.1f}x), {memory:.0f} MiB ({memory / peer_memory:.0%})"
        for seconds, memory in ours
    ]
    return f"| {archive.name} ({archive.stat().st_size / 1e6:.0f} MB) | {' | '.join(cells)} |"


def time_repository(archives: list[Path], folder: Path) -> str:
    """Each model has a base that its specs extend. A fifth are in float16, which scans the weights."""
    for archive in archives:
        (folder / f"{archive.name}.yaml").write_text(f"{starter(archive)}model: {archive.resolve()}\n")
    for index in range(SPECS):
        archive = archives[index % len(archives)]
        kinds = [
            f"replicas: {1 + index}",
            f"precision: {{compute: float16}}\ntolerance: {1 / (1 + index)}",
            f"fusion: {{blocklist: [{FORMATS[archive.suffix][1]}], max_group_size: {1 + index}}}",
            f"quantization: {{weights: int8}}\nbackend_options: {{intra_op_num_threads: {1 + index}}}",
            f"backend: openvino\nreplicas: {1 + index}",
        ]
        (folder / f"{index}.yaml").write_text(f"extends: {archive.name}.yaml\n{kinds[index % len(kinds)]}\n")
    runs = [measure([PROGRAM, "validate", str(folder)]) for _ in range(ROUNDS)]
    seconds, memory = map(statistics.median, zip(*runs, strict=True))
    return f"A folder of {SPECS} specs over {len(archives)} models: {seconds:.2f} s, {memory:.0f} MiB"


def random_graph(size: int) -> Graph:
    """Each operator reads two recent values. Some are views, some write in place, and a tenth is blocked."""
    rng = random.Random(0)
    targets = ["aten::add.Tensor"] * 6 + ["aten::view", "aten::relu_", "aten::mul.Tensor", "aten::gelu"]
    names, nodes = ["x"], []
    for index in range(size):
        arguments = tuple(Argument(name, Ref(rng.choice(names[-8:]))) for name in ("self", "other"))
        nodes.append(Node(f"n{index}", rng.choice(targets), arguments))
        names.append(f"n{index}")
    return Graph(tuple(nodes), ("x",), (Ref(names[-1]),))


def time_planning(size: int) -> float:
    fusion = Fusion.from_dynamic({"blocklist": ["aten::gelu"], "min_group_size": 2, "max_group_size": 50})
    graph = random_graph(size)
    gc.collect()  # or planning would pay for the garbage of building the graph
    start = time.process_time()
    make_plan(graph, fusion)
    return time.process_time() - start


def time_selectors(count: int) -> float:
    """Each selector picks one operator of a model that has twice as many."""
    names = ["x", *(f"n{index}" for index in range(2 * count))]
    nodes = [
        Node(
            name,
            "aten::relu",
            (Argument("self", Ref(names[index])),),
            ((f"{index // 2}.{index % 2}", "ReLU"),),
        )
        for index, name in enumerate(names[1:])
    ]
    model = Model(Graph(tuple(nodes), ("x",), (Ref(names[-1]),)))
    spec = compilespec.CompileSpec(
        backend="eager", fusion={"blocklist": [{"module": f"{i}.0"} for i in range(count)]}
    )
    gc.collect()
    start = time.process_time()
    check_model(spec, model)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description="Time model checks and planning.")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--models", nargs="*", default=["minilm.pt2", "resnet50.pt2", "xenova.onnx"])
    parser.add_argument("--repository", nargs="+", default=["minilm.pt2", "reranker.pt2", "resnet50.pt2"])
    arguments = parser.parse_args()
    shared = [arguments.folder / name for name in arguments.repository]
    archives = [arguments.folder / name for name in arguments.models]
    if missing := [str(archive) for archive in dict.fromkeys([*archives, *shared]) if not archive.exists()]:
        parser.error(f"run benchmarks/export_models.py first, to make {', '.join(missing)}")

    compileall.compile_dir(Path(compilespec.__file__).parent, quiet=1)  # as pip has done for torch
    print("| Model | Its loader | `validate --model` | with the float16 scan |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for archive in archives:
            print(compare_with_loader(archive, Path(scratch)), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        print(f"\n{time_repository(shared, Path(scratch))}", flush=True)
    rounds = [(time_planning(5_000), time_planning(50_000)) for _ in range(ROUNDS)]
    small, large = map(statistics.median, zip(*rounds, strict=True))
    print(f"Planning: 5,000 nodes in {small:.3f} s, 50,000 in {large:.3f} s ({large / small:.1f}x)")
    rounds = [(time_selectors(70), time_selectors(700)) for _ in range(ROUNDS)]
    small, large = map(statistics.median, zip(*rounds, strict=True))
    print(f"Selectors: 70 in {small:.3f} s, 700 in {large:.3f} s ({large / small:.1f}x)")


if __name__ == "__main__":
    main()
