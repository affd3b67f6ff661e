"""Real inputs that come with the installed packages: one kind to calibrate on, and another to judge by."""

import re
from importlib.metadata import distribution
from pydoc_data.topics import topics

import numpy as np
import transformers
from export_models import HUB_NAMES

SENTENCES, BATCH = 128, 8


def sentences(kind):
    """Draws them from software licences, or from Python's manual."""
    if kind == "licences":
        files = (each for name in ("numpy", "torch", "onnx") for each in distribution(name).files)
        text = " ".join(each.read_text("utf-8") for each in files if each.name.startswith("LICENSE"))
    else:
        text = " ".join(topics.values())
    found = re.findall(r"(?<=\. )[A-Z][a-z]+ [\w ,;'\"()-]+\.(?= )", " ".join(text.split()))
    plain = sorted({each for each in found if 5 <= len(each.split()) <= 45})
    return np.random.default_rng(0).choice(plain, SENTENCES, replace=False).tolist()


def text_batches(name, kind):
    """Each is padded to its longest. The reranker's query is the start of the batch's first passage."""
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(HUB_NAMES[name]), sentences(kind)
    batches = []
    for start in range(0, len(texts), BATCH):
        passages = texts[start : start + BATCH]
        queries = [[" ".join(passages[0].split()[:7])] * BATCH] if name == "reranker" else []
        encoded = tokenizer(*queries, passages, padding=True)
        batches.append({key: np.array(encoded[key]) for key in ("input_ids", "attention_mask")})
    return batches
