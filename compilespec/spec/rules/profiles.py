"""Rules for profiles and their input sets."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from compilespec.core.diagnostics import Diagnostic, error, quoted, warning
from compilespec.core.keypath import KeyPath
from compilespec.spec.backend_names import GLOW_BACKENDS
from compilespec.spec.dtypes import OFFSET_RANGES
from compilespec.spec.folding import InputFault, folded, label_of
from compilespec.spec.globs import is_glob
from compilespec.spec.scopes import Spec, input_set_places
from compilespec.spec.sections import Axis, Input


def repeats(spec: Spec) -> Iterator[Diagnostic]:
    is_glow = spec.backend in GLOW_BACKENDS
    report = warning if is_glow and spec.lazy else error  # Glow minds only when it compiles in advance.
    names = set()
    signatures: set[Hashable] = set()
    for index, profile in enumerate(spec.profiles):
        here = ("profiles", index)
        if profile.name in names:
            yield error(
                "repeated-profile", f"an earlier profile is called {quoted(profile.name)}", (*here, "name")
            )
        if profile.name is not None:
            names.add(profile.name)
        if not profile.input_sets and not is_glow:
            if (own := frozenset(profile.axes.items())) in signatures:
                yield error(
                    "repeated-signature", "an earlier profile already takes the model's own signature", here
                )
            signatures.add(own)
        axes = spec.value_in_force(index, "axes")
        for row, inputs in enumerate(profile.input_sets):
            signature = _signature(inputs, axes)
            if signature in signatures:
                message = (
                    "an earlier input set has the same dtypes and shapes, so no call would reach this one"
                )
                yield report("repeated-signature", message, (*here, "input_sets", row))
            signatures.add(signature)


def input_sets(spec: Spec) -> Iterator[Diagnostic]:
    expected = None
    for _, here, inputs in input_set_places(spec):
        if inputs is None:
            continue
        if not _has_globs(inputs):  # Only the model knows how many inputs those stand for.
            expected = len(inputs) if expected is None else expected
            if len(inputs) != expected:
                message = f"this input set has {len(inputs)} inputs, and an earlier one has {expected}"
                yield error("unequal-input-sets", message, here)
        if holds_nothing(tensor.shape for tensor in inputs):
            column = next(column for column, tensor in enumerate(inputs) if tensor.shape)
            message = "a size of 0 leaves the tensor empty, and no other input has any values"
            hint = "a name, such as batch, keeps a dimension dynamic"
            yield warning("bad-shape", message, (*here, column, "shape"), hint=hint)
        yield from folded(_entry_faults(inputs, here))


def holds_nothing(shapes: Iterable[Sequence[object]]) -> bool:
    """Whether every input but the scalars is empty. One empty input is usual, as a KV cache is at first."""
    return {0 in shape for shape in shapes if shape} == {True}


def _has_globs(inputs: Sequence[Input]) -> bool:
    return any(is_glob(tensor.name) for tensor in inputs)


def _entry_faults(inputs: Sequence[Input], path: KeyPath) -> Iterator[InputFault]:
    names = set()
    for column, tensor in enumerate(inputs):
        if tensor.name is not None and tensor.name in names:
            report = error if is_glob(tensor.name) else warning
            message = f"an earlier input of this set is called {quoted(tensor.name)}"
            yield label_of(tensor, column), report("repeated-input", message, (*path, column, "name"))
        names.add(tensor.name)
        if tensor.dtype in OFFSET_RANGES or tensor.scale is not None or tensor.offset is not None:
            yield from ((label_of(tensor, column), each) for each in _quantisation(tensor, (*path, column)))


def _signature(inputs: tuple[Input, ...], axes: Mapping[str, Axis]) -> Hashable:
    """Makes a key that is equal for input sets that take the same calls, whatever their axes are called."""
    numbers: dict[str, int] = {}
    # Beside a glob, an entry's position does not say which inputs it is for.
    signature: list[Hashable] = [tensor.name for tensor in inputs] if _has_globs(inputs) else []
    for tensor in inputs:
        shape = tensor.shape
        if str in map(type, shape):
            shape = tuple(
                numbers.setdefault(s, -1 - len(numbers)) if isinstance(s, str) else s for s in shape
            )
        signature += (tensor.dtype, tensor.scale, tensor.offset, shape)
    bounds = ((number, axes[name].min, axes[name].max) for name, number in numbers.items() if name in axes)
    return (*signature, *(each for each in bounds if each[1:] != (None, None)))


def _quantisation(tensor: Input, path: KeyPath) -> Iterator[Diagnostic]:
    offsets = OFFSET_RANGES.get(tensor.dtype)
    for key, value in (("scale", tensor.scale), ("offset", tensor.offset)):
        if offsets is None and value is not None:
            yield error(
                "bad-quantisation", f"{tensor.dtype} is not quantised, and takes no {key}", (*path, key)
            )
        elif offsets is not None and value is None:
            yield error("bad-quantisation", f"{tensor.dtype} is quantised, and needs its {key}", (*path, key))
    if offsets is not None and tensor.offset is not None and tensor.offset not in offsets:
        message = f"expected {offsets[0]} to {offsets[-1]} for {tensor.dtype}, got {quoted(tensor.offset)}"
        yield error("bad-quantisation", message, (*path, "offset"))
