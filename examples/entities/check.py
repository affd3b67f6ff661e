"""Counts the texts that get other entities from a build, with Hugging Face's own pipeline.

It shares no code with `evaluate` or with entities.py, and should give the same share.
"""

import sys
from pathlib import Path

from export import NAME, ROWS
from transformers import pipeline

import compilespec


def main(build: str) -> None:
    texts = Path("judge/sentences.txt").read_text("utf-8").splitlines()
    tagger = pipeline("ner", NAME, aggregation_strategy="simple", batch_size=ROWS, device="cpu")

    def entities() -> list[list[tuple[str, int, int]]]:
        return [
            [(each["entity_group"], each["start"], each["end"]) for each in found] for found in tagger(texts)
        ]

    expected, runner = entities(), compilespec.launch(build)
    tagger.model.forward = lambda input_ids, attention_mask, **_: runner(
        input_ids=input_ids, attention_mask=attention_mask
    )
    changed = sum(ours != theirs for ours, theirs in zip(entities(), expected, strict=True))
    print(f"{changed} of {len(texts)} texts get other entities: {changed / len(texts):.3g}")


if __name__ == "__main__":
    main(sys.argv[1])
