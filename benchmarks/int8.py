"""int8 and `padding.skip` beside their peers, calibrated on one kind of input and judged on another.

python benchmarks/int8.py [--models NAME ...] [--without-vnni] [--search]
"""

import ctypes
import logging
import subprocess
import tempfile
import time
from pathlib import Path

from harness import ONE_THREAD, command, command_line, hand_written, print_table

# isort: split
import numpy as np

import compilespec

TEXT, IMAGES = ("minilm", "sst2", "reranker", "bert"), ("vit", "resnet50")
CROPS, TOKENS = {"vit": 64, "resnet50": 200}, 96
SEARCHED = {"minilm": ("cosine", 0.02), "sst2": ("relative_l2", 0.1), "reranker": ("relative_l2", 0.03)}
FLOAT32 = "float32, plain ONNX Runtime"


def hide_vnni():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("hide_vnni.c"), Path(folder, "hide_vnni.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        if ctypes.CDLL(library).hide_vnni():
            raise SystemExit("this processor cannot hide its features")


def saved(batches, folder):
    folder.mkdir()
    for number, batch in enumerate(batches):
        np.savez(folder / f"{number:02}.npz", **batch)
    return folder


def session(backend, file):
    """Gives a function from a batch to the outputs."""
    call = hand_written(backend, None, feed := {}, file)
    return lambda batch: (feed.update(batch), call())[1]


def peers(name, folder, calibration, scratch):
    import nncf
    import onnx
    import openvino
    from export_models import onnx_file
    from onnxruntime.quantization import quantize_dynamic

    yield FLOAT32, session("onnxruntime", source := onnx_file(name, folder))
    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantiser's shape inference refuses the exporter's.
    quantize_dynamic(model, file := scratch / "dynamic.onnx", per_channel=True)
    yield "`quantize_dynamic`", session("onnxruntime", file)
    if calibration:
        kind = None if name == "resnet50" else nncf.ModelType.TRANSFORMER
        found = nncf.quantize(openvino.Core().read_model(source), nncf.Dataset(calibration), model_type=kind)
        openvino.save_model(found, file := scratch / "nncf.xml", compress_to_fp16=False)
        yield "NNCF", session("openvino", file)


def ours(model, label, calibration=None, backend="onnxruntime"):
    mode = next(
        (
            each
            for each in ("static", "dynamic", "float")
            if each in label.replace("weights", "float").split()
        ),
        None,
    )
    files = [calibration] if mode == "static" else []
    spec = compilespec.CompileSpec(
        backend=backend,
        backend_options=ONE_THREAD[backend],
        quantization={"weights": "int8", "activations": mode, "calibration": files} if mode else {},
        padding={"mask": "attention_mask", "skip": True} if "skip" in label else {},
    )
    runner = compilespec.launch(spec, model)
    return f"ours, {label}", lambda batch: runner(**batch)


def race(calls, batches):
    """Gives each one's first outputs, and its median speed over float32, in rounds that interleave them."""
    outputs, times = {each: [] for each in calls}, {each: [] for each in calls}
    for batch in (batches[0], *batches):
        for label, call in calls.items():
            start = time.process_time()
            found = call(batch)
            times[label].append(time.process_time() - start)
            outputs[label].append(np.array(found if isinstance(found, np.ndarray) else found[0]))
    speeds = {each: f"{np.median(np.divide(times[FLOAT32], own)[1:]):.2f}" for each, own in times.items()}
    return {label: each[1:] for label, each in outputs.items()}, speeds


def error(found, expected, batch):
    """For an encoder, 1 - cosine of each mean-pooled sentence. For logits, the relative L2 distance."""
    if found.ndim < 3:
        return np.linalg.norm(found - expected) / np.linalg.norm(expected)
    one, other = ((each * batch["attention_mask"][..., None]).sum(1) for each in (found, expected))
    return np.mean(1 - (one * other).sum(1) / np.linalg.norm(one, axis=1) / np.linalg.norm(other, axis=1))


def same_top(found, expected):
    return (
        f"{np.mean([one.argmax() == other.argmax() for one, other in zip(found, expected, strict=True)]):.1%}"
    )


def encoder(name, folder, scratch):
    from corpus import image_batches, text_batches
    from export_models import archive

    if name in TEXT:
        seen, unseen = (text_batches(name, kind) for kind in ("licences", "manual"))
        alone = [
            {key: each[:1, : batch["attention_mask"][0].sum()] for key, each in batch.items()}
            for batch in unseen
        ]
        labels = ["float32", "float32 skip", "dynamic", "dynamic skip", "static", "static skip"]
    else:
        seen, unseen = image_batches(name, "calibration", 32), image_batches(name, "test", CROPS[name])
        labels = ["static"] if name == "resnet50" else ["float32", "dynamic", "static"]
    model, calibration = archive(name, folder), saved(seen, scratch / "seen")
    calls = dict(peers(name, folder, seen, scratch)) | dict(ours(model, each, calibration) for each in labels)
    calls |= dict([ours(model, "static on OpenVINO", calibration, "openvino")] if name in IMAGES else [])
    outputs, speeds = race(calls, unseen)
    of_one = race(calls, alone * 3)[1] if name in TEXT else speeds
    for label, found in outputs.items():
        errors = list(map(error, found, outputs[FLOAT32], unseen))
        same = same_top(found, outputs[FLOAT32]) if name in IMAGES else ""
        yield (
            name,
            label,
            speeds[label] * (name in TEXT),
            of_one[label],
            f"{np.mean(errors):.2g}",
            f"{max(errors):.2g}",
            same,
        )


def decoder(name, folder, scratch):
    """Each reads the same text a token at a time, with its own cache."""
    import transformers
    from corpus import sentences
    from export_models import DECODERS, archive, example_inputs

    def stepping(call, flatten):
        past = dict.fromkeys(names, np.zeros((1, 3, 0, 64), np.float32))

        def step(batch):
            kept = {key: each[:, :, : batch["position_ids"].item()] for key, each in past.items()}
            logits, *cache = flatten(call(batch | kept))
            past.update(zip(names, cache, strict=True))
            return logits

        return step

    names = [f"past_{layer}_{part}" for layer in range(len(example_inputs(name)[2])) for part in (0, 1)]
    ids = transformers.AutoTokenizer.from_pretrained(DECODERS[name]).encode(" ".join(sentences("manual")))
    steps = [
        {"input_ids": np.array([[each]]), "position_ids": np.array([[n]])}
        for n, each in enumerate(ids[:TOKENS])
    ]
    calls = {label: stepping(call, list) for label, call in peers(name, folder, None, scratch)}
    for label, call in (ours(archive(name, folder), each) for each in ("float32", "weights", "dynamic")):
        calls[label] = stepping(
            call, lambda found: [found[0], *(each for layer in found[1] for each in layer)]
        )
    outputs, speeds = race(calls, steps)
    for label, found in outputs.items():
        errors = [error(one[0], other[0], None) for one, other in zip(found, outputs[FLOAT32], strict=True)]
        yield (
            name,
            label,
            "",
            speeds[label],
            f"{np.mean(errors):.2g}",
            f"{max(errors):.2g}",
            same_top(found, outputs[FLOAT32]),
        )


def searched(name, folder, scratch):
    """`search` starts from float32 and an empty cache. Its winner is judged on the other text."""
    from corpus import text_batches
    from export_models import archive

    (metric, tolerance), model, file = SEARCHED[name], archive(name, folder), scratch / "spec.yaml"
    options, padding = ONE_THREAD["onnxruntime"], {"mask": "attention_mask"}
    given = {"backend_options": options, "padding": padding, "metric": metric, "tolerance": tolerance}
    compilespec.save(compilespec.CompileSpec(backend="onnxruntime", **given), file)
    seen = saved(text_batches(name, "licences"), scratch / "seen")
    printed, seconds = command("search", file, "--model", model, "--inputs", seen, "-o", file)
    logging.getLogger("search").error("%s\n%s", printed, file.read_text())
    found, spec = compilespec.evaluate(file, model, text_batches(name, "manual")), compilespec.load(file)
    form = f"{spec.backend}, {spec.quantization.activations}" + ", skip" * spec.padding.skip
    yield name, f"{metric} {tolerance}", f"{seconds:.0f} s", form, f"{found.worst:.2g}"


def main():
    parser = command_line(__doc__, (*TEXT, *IMAGES, "smollm2"))
    parser.add_argument("--without-vnni", action="store_true", help="hide all but AVX2 from the runtimes")
    parser.add_argument("--search", action="store_true", help="time `search` instead")
    given = parser.parse_args()
    if given.without_vnni:  # before any runtime is imported
        hide_vnni()
    logging.disable(logging.WARNING)
    cases = [(name, given.folder) for name in given.models if name in SEARCHED or not given.search]
    if given.search:
        print_table(["Model", "Tolerance", "Time", "Winner", "Worst on the other text"], cases, searched)
        return
    headings = ["Model", "Method", "Batch 8", "Batch 1", "Mean error", "Worst", "Same top class"]
    print_table(headings, cases, lambda name, *rest: (decoder if name == "smollm2" else encoder)(name, *rest))


if __name__ == "__main__":
    main()
