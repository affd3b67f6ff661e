"""Serves a build on sentences that it was not tuned on, and compares it with the Hugging Face module.

Needs compilespec, onnxruntime and tokenizers.
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import compilespec


def main(build: str) -> None:
    runner = compilespec.launch(build, strict=True)
    tokenizer = Tokenizer.from_file("tokenizer.json")
    tokenizer.enable_padding()

    def classify(texts: list[str]) -> np.ndarray:
        rows = tokenizer.encode_batch(texts)
        return runner(
            input_ids=np.array([row.ids for row in rows], np.int64),
            attention_mask=np.array([row.attention_mask for row in rows], np.int64),
        ).logits

    sentences = Path("sentences.txt").read_text("utf-8").splitlines()[32:]
    logits = np.concatenate([classify(sentences[start : start + 8]) for start in range(0, 32, 8)])
    expected = np.load("expected.npy")
    errors = [
        np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        for ours, theirs in zip(np.split(logits, 4), np.split(expected, 4), strict=True)
    ]
    print("error of each batch:", *(f"{error:.2g}" for error in errors))
    print(f"same label: {(logits.argmax(1) == expected.argmax(1)).sum()} of {len(sentences)}")
    print("torch imported:", "torch" in sys.modules)


if __name__ == "__main__":
    main(sys.argv[1])
