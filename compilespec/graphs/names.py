"""Describes a dump for its writer, and chooses the names of its inputs and outputs."""

import itertools
import keyword
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from compilespec.core.files import StrPath
from compilespec.graphs.int8 import Quantize
from compilespec.model.graph import Guard
from compilespec.model.shapes.input_sets import InputSet
from compilespec.model.shapes.symbols import Expression, evaluate
from compilespec.runtime.trees import Tree

# What torch calls an input that the model's author gave no name, as in `forward(self, *args)`.
_AUTOMATIC = re.compile(r"args_\d+|arg\d+_\d+")
# The Python code that torch makes from a graph needs these for itself.
_RESERVED = {*keyword.kwlist, "self", "torch", "pytree", "fx_pytree", "math", "operator", "inf", "nan"}


@dataclass(frozen=True)
class Names:
    """One entry for each of the model's inputs and outputs. A constant output has no name."""

    inputs: list[str]
    outputs: list[str | None]


class DumpFile(NamedTuple):
    """What `Program.save` is to write."""

    path: StrPath
    input_set: InputSet
    names: Names
    spec: str  # to embed
    samples: Sequence[Any] | None  # With none, the file holds nothing of its author's.
    verify: Callable[[Path], None]  # It gets the file before that takes its name, and may refuse it.
    quantize: Quantize | None
    guards: Sequence[Guard] = ()  # for an ONNX file to check at each call


def choose_names(
    input_set: InputSet, result: Tree, extension: str, output_names: Sequence[str] | None, prefer_traced: bool
) -> Names:
    """Chooses a unique name for each input and output.

    `result` is the structure of what the model returns.
    """
    model = input_set.model
    inputs = [_input_name(str(port.name), input_set, prefer_traced) for port in model.inputs]
    defaults = [key or port.name for key, port in zip(_keys(result), model.outputs, strict=True) if port.name]
    given = output_names or [""] * len(defaults)
    outputs = [name or str(default) for name, default in zip(given, defaults, strict=True)]

    suffix = "[{}]"
    if extension == ".pt2":
        inputs, outputs, suffix = list(map(as_identifier, inputs)), list(map(as_identifier, outputs)), "_{}"
    inputs = make_unique(inputs, suffix=suffix, avoid=outputs)
    unique_outputs = iter(make_unique(outputs, taken=inputs, suffix=suffix))
    named = [next(unique_outputs) if port.name else None for port in model.outputs]
    if extension == ".pt2":  # A size that the input set fixes becomes a literal, which has no name there.
        sizes = (
            evaluate(port.type, input_set.sizes) if isinstance(port.type, Expression) else None
            for port in model.outputs
        )
        named = [name if size is None else None for name, size in zip(named, sizes, strict=True)]
    return Names(inputs, named)


def make_unique(
    names: Sequence[str], *, taken: Collection[str] = (), avoid: Collection[str] = (), suffix: str = "[{}]"
) -> list[str]:
    """Makes names unique. A repeated or `taken` one gets the first suffix that is free.

    So `x, x, x[0]` become `x[1], x[2], x[0]`. No new name is one of `avoid`.
    """
    holders = Counter([*names, *taken])
    used = {*holders, *avoid}
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    unique = []
    for name in names:
        if holders[name] > 1:
            candidates = (name + suffix.format(number) for number in counters[name])
            name = next(candidate for candidate in candidates if candidate not in used)
            used.add(name)
        unique.append(name)
    return unique


def as_identifier(name: str) -> str:
    """Makes a name a Python identifier, as the names in a .pt2 graph become variables."""
    name = re.sub(r"\W+", "_", name.removesuffix("]"), flags=re.ASCII)
    if not re.match(r"_?[A-Za-z]", name):
        return "v" + name
    return name + "_" if name in _RESERVED else name


def is_users_trace(stack_trace: str) -> bool:
    """Whether a stack trace is of the user's code, and not of code that torch generated."""
    return "<eval_with_key>" not in stack_trace


def _input_name(traced: str, input_set: InputSet, prefer_traced: bool) -> str:
    if prefer_traced and not _AUTOMATIC.fullmatch(traced):
        return traced
    return input_set.names.get(traced, traced)


def _keys(tree: Tree, key: object = None) -> Iterator[str | None]:
    """Gives the dictionary key or the field that holds each leaf."""
    if tree.kind == "leaf":
        yield key if isinstance(key, str) else None
    for child, child_key in itertools.zip_longest(tree.children, tree.keys):
        yield from _keys(child, child_key)
