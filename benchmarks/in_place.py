"""A library's own code, with its model compiled in place, against eager torch and `torch.compile`."""

import copy
import statistics
import time
from pathlib import Path

import harness
import numpy as np
import torch

import compilespec

SENTENCES = Path(__file__).with_name("sentences.txt").read_text("utf-8").splitlines()
SPEC = compilespec.CompileSpec(backend="onnxruntime", backend_options=harness.ONE_THREAD["onnxruntime"])
ROUNDS, TOKENS = 7, 24


def three_ways(model):
    """Eager, ours and Inductor's. `Module.compile` misses an encoder that `generate` calls directly."""
    ours, peer = compilespec.compile(copy.deepcopy(model), SPEC, strict=True), copy.deepcopy(model)
    for each in (peer, *([peer.get_encoder()] if model.config.is_encoder_decoder else [])):
        each.compile(dynamic=True)
    return model, ours, peer


def race(functions):
    """Each function's first result, and its median processor time over rounds that interleave them."""
    results, times = [each() for each in functions], [[] for _ in functions]
    for _ in range(ROUNDS):
        for function, own in zip(functions, times, strict=True):
            start = time.process_time()
            function()
            own.append(time.process_time() - start)
    return results, list(map(statistics.median, times))


def generating(models, name, inputs, **options):
    def generate(model):
        torch.manual_seed(0)
        return [
            model.generate(**each, max_new_tokens=TOKENS, min_new_tokens=TOKENS, **options).tolist()
            for each in inputs
        ]

    (expected, found, _), (eager, ours, peer) = race([lambda each=each: generate(each) for each in models])
    return (
        name,
        f"{eager * 1000:.0f} ms",
        f"{eager / ours:.2f}",
        f"{eager / peer:.2f}",
        "",
        str(found == expected),
    )


def gpt2(scratch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer, models = (
        AutoTokenizer.from_pretrained(name),
        three_ways(AutoModelForCausalLM.from_pretrained(name).eval()),
    )
    words = " ".join(SENTENCES).split()
    for length in range(1, 21):
        models[1].generate(
            **tokenizer(" ".join(words[:length]), return_tensors="pt"), max_new_tokens=2, pad_token_id=0
        )
    yield (
        "distilgpt2, twenty prompts",
        f"{compilespec.report_of(models[1])['graphs'].actual} graphs",
        "",
        "",
        "",
        "",
    )
    prompts = [tokenizer(SENTENCES[0], return_tensors="pt")]
    for kind, options in (("greedy", {}), ("sampling", {"do_sample": True}), ("4 beams", {"num_beams": 4})):
        yield generating(models, f"distilgpt2, {kind}", prompts, pad_token_id=0, **options)
    weights = [each.detach().flatten() for each in models[0].parameters()]
    _, [once] = race([lambda: [each.sum() for each in weights]])
    yield f"reading its weights {TOKENS} times", f"{once * TOKENS * 1000:.0f} ms", "", "", "", ""


def whisper(scratch):
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    name = "openai/whisper-tiny"
    seconds = np.arange(80_000) / 16_000
    clip = WhisperFeatureExtractor.from_pretrained(name)(
        np.sin(seconds**2 * 300), sampling_rate=16_000, return_tensors="pt"
    )
    yield generating(
        three_ways(WhisperForConditionalGeneration.from_pretrained(name).eval()),
        "whisper-tiny",
        [clip],
        language="en",
    )


def by_hand(model, example, scratch):
    """The same module, whose `forward` calls a session on its own export."""
    import onnxruntime

    axes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    result = model(**example)
    torch.onnx.export(
        model,
        (),
        scratch / "model.onnx",
        kwargs=dict(example),
        dynamic_shapes=dict.fromkeys(example, axes),
        verbose=False,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, twin = onnxruntime.InferenceSession(scratch / "model.onnx", options), copy.deepcopy(model)
    names = [each.name for each in session.get_inputs()]

    def forward(**inputs):
        outputs = session.run(None, {name: inputs[name].numpy() for name in names})
        return type(result)(**dict(zip(result, map(torch.from_numpy, outputs), strict=True)))

    twin.forward = forward
    return twin


def encoding(name, calls, is_same):
    (expected, found, _, _), (eager, ours, peer, hand) = race(calls)
    return (
        name,
        f"{eager * 1000:.0f} ms",
        f"{eager / ours:.2f}",
        f"{eager / peer:.2f}",
        f"{ours / hand:.3f}",
        str(is_same(found, expected)),
    )


def ner(scratch):
    from transformers import pipeline

    pipe = pipeline("token-classification", "dslim/bert-base-NER")
    models = (
        *three_ways(pipe.model),
        by_hand(pipe.model, pipe.tokenizer(SENTENCES[:2], padding=True, return_tensors="pt"), scratch),
    )
    texts = [f"Maria Lopez of Siemens in Lyon: {each}" for each in SENTENCES[:8]]

    def tag(model):
        pipe.model = model
        return [[(each["word"], each["entity"]) for each in found] for found in pipe(texts)]

    yield encoding(
        "bert-base-NER pipeline",
        [lambda each=each: tag(each) for each in models],
        lambda one, other: one == other,
    )


def embedder(scratch):
    from sentence_transformers import SentenceTransformer

    eager = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").eval()
    ours, peer, hand = (copy.deepcopy(eager) for _ in range(3))
    compilespec.compile(ours, SPEC, strict=True)
    peer[0].auto_model.forward = torch.compile(peer[0].auto_model.forward, dynamic=True)
    example = eager.tokenizer(SENTENCES[:2], padding=True, return_tensors="pt")
    hand[0].auto_model.forward = by_hand(eager[0].auto_model, example, scratch).forward
    calls = [
        lambda each=each: each.encode(SENTENCES[:32], batch_size=8) for each in (eager, ours, peer, hand)
    ]
    yield encoding(
        "MiniLM in sentence-transformers", calls, lambda one, other: np.allclose(one, other, atol=1e-5)
    )


CASES = {"gpt2": gpt2, "whisper": whisper, "ner": ner, "embedder": embedder}

if __name__ == "__main__":
    torch.set_num_threads(1)
    chosen = harness.command_line(__doc__, CASES).parse_args().models
    headings = "Call", "Eager", "Ours, times as fast", "Inductor", "Ours / exported by hand", "Same answers"
    harness.print_table(headings, [(CASES[each],) for each in chosen], lambda case, scratch: case(scratch))
