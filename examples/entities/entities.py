"""A metric in the user's own terms: the share of texts that get other entities."""

import numpy as np

LABELS = ["O", "B-MISC", "I-MISC", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC"]
SPECIAL_TOKENS = (0, 101, 102)  # padding, [CLS] and [SEP]

Arrays = dict[str, np.ndarray]


def entities_in(logits: np.ndarray, tokens: np.ndarray) -> list[tuple[str, int, int]]:
    """Gives each entity of one text as its kind, its first token and its last."""
    spans: list[tuple[str, int, int]] = []
    for position in np.flatnonzero(~np.isin(tokens, SPECIAL_TOKENS)):
        part, _, kind = LABELS[logits[position].argmax()].partition("-")
        if part == "I" and spans and spans[-1][0] == kind and spans[-1][2] == position - 1:
            spans[-1] = kind, spans[-1][1], position
        elif kind:
            spans.append((kind, position, position))
    return spans


def changed_texts(got: Arrays, expected: Arrays, inputs: Arrays) -> float:
    rows = zip(got["logits"], expected["logits"], inputs["input_ids"], strict=True)
    return float(np.mean([entities_in(ours, ids) != entities_in(theirs, ids) for ours, theirs, ids in rows]))
