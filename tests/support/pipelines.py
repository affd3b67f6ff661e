"""Modules for compiling in place. They are here so that they can be pickled."""

import dataclasses
import types

import torch


class Layer(torch.nn.Module):
    breaks = False

    def __init__(self):
        super().__init__()
        self.norm, self.down = torch.nn.LayerNorm(8), torch.nn.Linear(8, 8)
        self.activation, self.dropout = torch.nn.GELU(), torch.nn.Dropout(0.1)

    def forward(self, x):
        hidden = self.down(self.norm(x))
        if self.breaks:
            torch._dynamo.graph_break()
        return x + self.dropout(self.activation(hidden))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([Layer(), Layer()])
        self.register_buffer("scale", torch.rand(8))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x * self.scale


class Translator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Net(), Net()

    def forward(self, x):
        return self.decoder(self.encoder(x))

    def generate(self, x):
        encoded = self.encoder(x)
        return encoded, self.decoder(encoded)

    def score(self, x):
        return x.softmax(-1)


class Tagger(torch.nn.Module):
    """It takes a container and flags, as a library's model does."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(16, 8), torch.nn.Linear(8, 4)

    def forward(self, features, scale=None, **flags):
        hidden = self.embedding(features["ids"]) * features["mask"].unsqueeze(-1) * (scale or 1)
        logits = self.head(hidden)
        return {"logits": logits, "hidden": hidden} if flags.get("return_dict") else (logits,)


@dataclasses.dataclass(slots=True)
class Bounds:
    high: float = 1e6


class Scaled(torch.nn.Module):
    """Its result depends on attributes at several depths, and not on its tokenizer."""

    def __init__(self):
        super().__init__()
        self.linear, self.factor = torch.nn.Linear(4, 4), 2.0
        self.config = types.SimpleNamespace(shift=1, rope={"scales": [1.0]}, bounds=(Bounds(),))
        self.tokenizer = types.SimpleNamespace(words={})

    def forward(self, x, times=2, clip=False, clip_many=False):
        y = self.linear(x) * self.factor * (times or 7) + self.config.shift
        y = (y * self.config.rope["scales"][0]).clamp(max=self.config.bounds[0].high)
        return y.clamp(-50, 50) if clip or (clip_many and len(x) > 4) else y
