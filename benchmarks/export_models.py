"""Export the real models that the benchmarks use.

    python benchmarks/export_models.py [--folder FOLDER] [--models NAME ...]

The weights are downloaded from Hugging Face. An archive that is already there is left alone.
"""

import shutil
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from harness import command_line

HUB_NAMES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "bert": "google-bert/bert-base-uncased",
    "resnet50": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
    "t5-small": "google/flan-t5-small",
    "t5-base": "google/flan-t5-base",
}
DECODERS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PUBLISHED_ONNX = {"xenova": "Xenova/all-MiniLM-L6-v2", "kokoro": "onnx-community/Kokoro-82M-v1.0-ONNX"}
IMAGE_MODELS = ("resnet50", "vit")
DEFAULT_MODELS = ("minilm", "resnet50", "t5-small")


class TextEncoder(torch.nn.Module):
    """Returns a plain tensor. It adopts the source's children, so that module paths gain no prefix."""

    def __init__(self, source: torch.nn.Module) -> None:
        super().__init__()
        self._modules = source._modules
        self.run = source.forward

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.run(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


class TextClassifier(TextEncoder):
    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.run(input_ids=input_ids, attention_mask=attention_mask).logits


class Decoder(TextEncoder):
    """One step of a language model. Its cache comes and goes as a key and a value for each layer."""

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor, past: Any) -> Any:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        logits = self.run(input_ids=input_ids, position_ids=position_ids, past_key_values=cache).logits
        return logits, [(layer.keys, layer.values) for layer in cache.layers]


class ImageClassifier(torch.nn.Module):
    def __init__(self, source: torch.nn.Module) -> None:
        super().__init__()
        self._modules = source._modules
        self.run = source.forward

    def forward(self, pixel_values: torch.Tensor) -> Any:
        return self.run(pixel_values=pixel_values).logits


def build_module(name: str) -> torch.nn.Module:
    """The source module, in float32 and eval mode."""
    hub_name = (HUB_NAMES | DECODERS)[name]
    if name in IMAGE_MODELS:
        classifier = transformers.AutoModelForImageClassification.from_pretrained(hub_name)
        return ImageClassifier(classifier).eval()
    if name in ("reranker", "sst2"):
        return TextClassifier(
            transformers.AutoModelForSequenceClassification.from_pretrained(hub_name)
        ).eval()
    if name == "smollm2":
        return Decoder(
            transformers.AutoModelForCausalLM.from_pretrained(hub_name, dtype=torch.float32)
        ).eval()
    if name in ("minilm", "bert"):
        return TextEncoder(transformers.AutoModel.from_pretrained(hub_name, dtype=torch.float32)).eval()
    # T5's default attention exports to .pt2, but not on to ONNX.
    encoder = transformers.T5EncoderModel.from_pretrained(
        hub_name, dtype=torch.float32, attn_implementation="eager"
    )
    return TextEncoder(encoder).eval()


def example_inputs(name: str) -> tuple[Any, ...]:
    generator = torch.Generator().manual_seed(0)
    if name in IMAGE_MODELS:
        return (torch.randn(1, 3, 224, 224, generator=generator),)
    input_ids = torch.randint(1000, 20000, (2, 32), generator=generator)
    if name == "smollm2":
        past = [tuple(torch.randn(2, 3, 5, 64, generator=generator) for _ in "kv") for _ in range(30)]
        return input_ids, torch.arange(5, 37).repeat(2, 1), past
    attention_mask = torch.ones_like(input_ids)
    attention_mask[1, 24:] = 0
    return input_ids, attention_mask


def export_program(name: str) -> torch.export.ExportedProgram:
    axes = {
        0: torch.export.Dim("batch", min=1, max=64),
        1: torch.export.Dim("sequence", min=2, max=512),
    }
    dynamic_shapes: Any = None if name in IMAGE_MODELS else (axes, axes)
    if name == "smollm2":
        tokens = {0: axes[0], 1: torch.export.Dim("sequence", min=1, max=512)}
        cached = {0: axes[0], 2: torch.export.Dim("past", min=0, max=2048)}
        dynamic_shapes = (tokens, tokens, [(cached, cached)] * 30)
    return torch.export.export(build_module(name), example_inputs(name), dynamic_shapes=dynamic_shapes)


def archive(name: str, folder: Path) -> Path:
    """The path of the model's archive, which is exported first if it is missing."""
    path = folder / f"{name}.pt2"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        with partial.open("wb") as stream:
            torch.export.save(export_program(name), stream)
        partial.replace(path)
    return path


def onnx_file(name: str, folder: Path) -> Path:
    """The same, for a published ONNX file, or what torch's exporter makes of the archive."""
    path = folder / f"{name}.onnx"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if name in PUBLISHED_ONNX:
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(huggingface_hub.hf_hub_download(PUBLISHED_ONNX[name], "onnx/model.onnx"), partial)
        else:
            torch.onnx.export(torch.export.load(archive(name, folder)), verbose=False).save(partial)
        partial.replace(path)
    return path


def main() -> None:
    arguments = command_line(__doc__, HUB_NAMES | DECODERS | PUBLISHED_ONNX, DEFAULT_MODELS).parse_args()
    for name in arguments.models:
        print((onnx_file if name in PUBLISHED_ONNX else archive)(name, arguments.folder))


if __name__ == "__main__":
    main()
