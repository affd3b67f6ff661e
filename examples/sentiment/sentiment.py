"""From a running Hugging Face pipeline to a served int8 build. The sentences are model-written."""

from pathlib import Path

from transformers import pipeline

import compilespec

sentences = Path("sentences.txt").read_text("utf-8").splitlines()
pipe = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
before = pipe(sentences[32:])

with compilespec.record(pipe.model, "calls"):
    pipe(sentences[:32], batch_size=5)
tuned = compilespec.tune("sentiment.yaml", pipe.model, "calls")
compilespec.build(tuned.spec, pipe.model, "served", batches="calls")
compilespec.compile(pipe.model, "served", strict=True)

after = pipe(sentences[32:])
print(
    sum(one["label"] == other["label"] for one, other in zip(before, after, strict=True)), "of 32 labels kept"
)
