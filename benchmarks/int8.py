"""`search` on real models, beside ONNX Runtime's `quantize_dynamic`, judged on unseen batches.

python benchmarks/int8.py [--folder FOLDER] [--models NAME ...]
"""

import logging
import statistics
import time
from pathlib import Path

from harness import command, command_line, hand_written, print_table

# isort: split
import numpy as np
import onnx
import torch
import transformers
from export_models import HUB_NAMES, archive, build_module, onnx_file
from tune import photo_crops, run_module

import compilespec
from compilespec.accuracy.metrics import largest_error

# The metric, the tolerance, and how many batches are searched and unseen.
CASES = {
    "reranker": ("relative_l2", 0.03, 6, 12),
    "minilm": ("cosine", 0.02, 6, 12),
    "resnet50": ("top1", 0.01, 9, 40),
}
PEERS = {"defaults": {}, "per channel, 7 bits": {"per_channel": True, "reduce_range": True}}
ROUNDS = 24


def make_batches(name, seen, unseen):
    """No sentence is in both halves."""
    if name == "resnet50":
        crops = [{"pixel_values": crop} for crop in photo_crops(seen + unseen)]
        return crops[:seen], crops[seen:]
    sentences = Path(__file__).with_name("sentences.txt").read_text().splitlines()
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(HUB_NAMES[name]), np.random.default_rng(0)

    def batch(pool):
        passages = [" ".join(rng.choice(pool, 2, replace=False)) for _ in range(8)]
        queries = [[" ".join(passages[0].split()[:7])] * 8] if name == "reranker" else []
        encoded = tokenizer(*queries, passages, padding=True)
        return {key: np.array(encoded[key]) for key in ("input_ids", "attention_mask")}

    return [batch(sentences[::2]) for _ in range(seen)], [batch(sentences[1::2]) for _ in range(unseen)]


def searched(name, model, batches, scratch):
    """The build of the winner, and a description of it."""
    metric, tolerance, *_ = CASES[name]
    options = {"intra_op_num_threads": 1}
    given = compilespec.CompileSpec(
        backend="onnxruntime", backend_options=options, metric=metric, tolerance=tolerance
    )
    compilespec.save(given, spec := scratch / "spec.yaml")
    inputs = []
    for number, batch in enumerate(batches):
        np.savez(file := scratch / f"{number}.npz", **batch)
        inputs += ["--inputs", file]
    printed, seconds = command("search", spec, "--model", model, *inputs, "-o", spec)
    print(printed, spec.read_text(), sep="\n", flush=True)
    compilespec.build(spec, model, scratch / "built", batches=inputs[1::2], strict=True)
    return scratch / "built", f"`search`, in {seconds:.0f} s"


def peers(name, folder, scratch):
    from onnxruntime.quantization import quantize_dynamic

    yield "float32", (source := onnx_file(name, folder))
    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantiser's shape inference refuses the exporter's.
    for number, (label, options) in enumerate(PEERS.items()):
        quantize_dynamic(
            onnx.ModelProto.FromString(model.SerializeToString()),
            file := scratch / f"{number}.onnx",
            **options,
        )
        yield f"`quantize_dynamic`, {label}", file


def measure(name, folder, scratch):
    metric, _, *counts = CASES[name]
    seen, unseen = make_batches(name, *counts)
    built, label = searched(name, archive(name, folder), seen, scratch)
    runner, feed = compilespec.launch(built), {}
    files = dict(peers(name, folder, scratch))
    calls = {each: hand_written("onnxruntime", None, feed, file) for each, file in files.items()}
    calls[label], files[label] = lambda: [runner(**feed)], built

    module = build_module(name)
    errors, times = {each: [] for each in calls}, {each: [] for each in calls}
    for number in range(max(ROUNDS, len(unseen))):
        feed.update(batch := unseen[number % len(unseen)])
        expected = run_module(module, batch, torch.float32)
        for each, call in calls.items():
            start = time.process_time()
            outputs = call()
            times[each].append(time.process_time() - start)
            errors[each].append(largest_error(outputs, [expected], metric))
    for each, path in files.items():
        speed = statistics.median(np.divide(times["float32"], times[each]))
        size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) / 2**20
        found = errors[each][: len(unseen)]
        yield [name, each, f"{speed:.2f}", f"{np.mean(found):.2g}", f"{max(found):.2g}", f"{size:.1f}"]


def main():
    given = command_line(__doc__, CASES).parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    cases = ((name, given.folder) for name in given.models)
    print_table(["Model", "Method", "Speed", "Mean error", "Worst", "MiB"], cases, measure)


if __name__ == "__main__":
    main()
