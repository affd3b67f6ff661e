"""Readable names for a model's dynamic sizes. Only a dump or an ONNX file may have some of its own."""

import re
from collections.abc import Iterable, Iterator

from compilespec.model.graph import ANY_SHAPE, Model, TensorType
from compilespec.model.shapes.affine import equated
from compilespec.model.shapes.families import stem_of
from compilespec.model.shapes.signature import show_range, size_range, tensor_inputs
from compilespec.model.shapes.symbols import Expression, Size, show, symbols_in

_MADE_UP = re.compile(r"\b(?:[su]|unk__)[0-9]+\b|\[[0-9]+\]$")  # by an exporter, or by our reader
# torch tells the kind of a symbol by its first letter, and AOTInductor only compiles sizes that start with s.
SYMBOL_PREFIX = "s_"


class AxisNames:
    """Each is fit for an input set. Sizes that the model's guards make equal have one name."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._twins = _twins(model)
        self._names: dict[Expression, str] = {}
        self._taken: set[str] = set()
        tensors = tensor_inputs(model)
        sizes = [size for each in tensors.values() for size in each.shape if isinstance(size, Expression)]
        prefix = SYMBOL_PREFIX if model.format == "torch" else ""
        given = {size: str(size).removeprefix(prefix) for size in sizes if size.head == "Symbol"}
        # Its author's names come first, and of those the ones that need no change.
        for size, name in sorted(given.items(), key=lambda item: _identifier(item[1]) != item[1]):
            if not _MADE_UP.search(name):
                self._give(size, _identifier(name))
        for name, tensor in tensors.items():
            for axis, each in enumerate(tensor.shape):
                if isinstance(each, Expression) and tensor.shape != ANY_SHAPE:
                    self._give(each, *self._guesses(name, tensor, axis))
        for port in model.inputs:
            if isinstance(port.type, Expression):
                self._give(port.type, _identifier(str(port.name)))
        self._symbols = {str(size): name for size, name in self._names.items() if size.head == "Symbol"}
        for size in self._names:
            for symbol in sorted(symbols_in(size) - self._symbols.keys()):  # as where only 2*n is an axis
                self._symbols[symbol] = self._free("n")

    def of(self, size: Size) -> int | str:
        """Gives a size's name or, if no input has that size, its formula in those names."""
        if isinstance(size, int) or size in self._names:
            return size if isinstance(size, int) else self._names[size]
        # By words, since in an ONNX file a whole formula is one symbol.
        return re.sub(r"\w+", lambda word: self._symbols.get(word[0], word[0]), str(size))

    def describe(self, sizes: Iterable[object]) -> list[str]:
        """Describes each dynamic size once, as in "batch: 1 to 64"."""
        by_name = {self.of(size): size for size in sizes if isinstance(size, Expression)}
        return [self._describe(size) for size in by_name.values()]

    def _describe(self, size: Expression) -> str:
        relation = "" if size.head in ("Symbol", "Unknown") else f", always {show(size, self._symbols)}"
        return f"{self.of(size)}: {show_range(size_range(self._model, size))}{relation}"

    def _give(self, size: Expression, *choices: str) -> None:
        if size not in self._names:
            name = next((each for each in choices if each not in self._taken), choices[-1])
            self._names |= dict.fromkeys(self._twins.get(size, [size]), self._free(name))

    def _free(self, name: str) -> str:
        found, number = name, 1
        while found in self._taken:
            number += 1
            found = f"{name}{number}"
        self._taken.add(found)
        return found

    def _guesses(self, name: str, tensor: TensorType, axis: int) -> Iterator[str]:
        dynamic = [index for index, size in enumerate(tensor.shape) if isinstance(size, Expression)]
        size, stem = tensor.shape[axis], _identifier(stem_of(name).rstrip("_"))
        if isinstance(size, Expression) and size.head == "Symbol":
            if axis == 0 and not self._names:
                yield "batch"
            if axis == 1 == len(tensor.shape) - 1 and "int" in tensor.dtype:
                yield "sequence"
        is_picture = len(tensor.shape) == 4 and [index for index in dynamic if index] == [2, 3]
        if is_picture and axis and tensor.shape[2] != tensor.shape[3]:
            yield "height" if axis == 2 else "width"
        if axis == dynamic[-1]:
            yield stem if stem_of(name) != name and len(stem) > 1 else f"{_identifier(name)}_length"
        yield f"{_identifier(name)}_axis{axis}"


def _identifier(text: str) -> str:
    name = "_".join(re.findall("[A-Za-z0-9_]+", text.replace("+", " plus ")))
    return name if re.match("[A-Za-z_]", name) else f"size{name}"


def _twins(model: Model) -> dict[Expression, list[Expression]]:
    """Finds the symbols that guards make equal, as torch may give one `Dim` several."""
    twins: dict[Expression, list[Expression]] = {}
    for pair in filter(None, (equated(guard.condition) for guard in model.guards if guard.condition)):
        sizes = (Expression("Symbol", (symbol,)) for symbol in pair)
        joined = list(dict.fromkeys(twin for size in sizes for twin in twins.get(size, [size])))
        twins |= dict.fromkeys(joined, joined)
    return twins
