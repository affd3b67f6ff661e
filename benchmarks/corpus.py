"""Real inputs that come with the installed packages: one kind to calibrate on, and another to judge by."""

import re
from importlib.metadata import distribution
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import transformers
from export_models import HUB_NAMES
from PIL import Image

SENTENCES, BATCH = 128, 8
PHOTOGRAPHS = {  # of scikit-image
    "calibration": (
        "camera.png",
        "coins.png",
        "ihc.png",
        "hubble_deep_field.jpg",
        "gravel.png",
        "retina.jpg",
    ),
    "test": ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_right.png", "rocket.jpg"),
}
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # the mean and the deviation of each colour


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


def photo_crops(kind, count):
    """Gives distinct crops, as an image classifier takes them. The two kinds have other photographs."""
    folder = Path(distribution("scikit-image").locate_file("skimage/data"))
    names = PHOTOGRAPHS[kind]
    images, rng = [Image.open(folder / each).convert("RGB") for each in names], np.random.default_rng(0)
    for number in range(count):
        image = images[number % len(images)]
        side = int(min(image.size) * rng.uniform(0.6, 1))
        left, top = (rng.integers(each - side + 1) for each in image.size)
        yield image.resize((224, 224), Image.BICUBIC, (left, top, left + side, top + side))


def image_batches(name, kind, count):
    mean, deviation = ([0.5], [0.5]) if name == "vit" else IMAGENET
    pixels = ((np.asarray(each) / 255 - mean) / deviation for each in photo_crops(kind, count))
    return [{"pixel_values": each.transpose(2, 0, 1)[None].astype(np.float32, order="C")} for each in pixels]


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
