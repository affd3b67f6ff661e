"""Rules for profiles and their input sets."""

from collections.abc import Hashable, Iterator

from compilespec.core.diagnostics import Diagnostic, error, quoted, warning
from compilespec.core.keypath import KeyPath
from compilespec.spec.backend_names import GLOW_BACKENDS
from compilespec.spec.dtypes import OFFSET_RANGES
from compilespec.spec.rules.scopes import Spec
from compilespec.spec.sections import Input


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
            if None in signatures:
                yield error(
                    "repeated-signature", "an earlier profile already takes the model's own signature", here
                )
            signatures.add(None)
        for row, inputs in enumerate(profile.input_sets):
            signature = _signature(inputs)
            if signature in signatures:
                message = (
                    "an earlier input set has the same dtypes and shapes, so no call would reach this one"
                )
                yield report("repeated-signature", message, (*here, "input_sets", row))
            signatures.add(signature)


def input_sets(spec: Spec) -> Iterator[Diagnostic]:
    expected = None
    for index, profile in enumerate(spec.profiles):
        for row, inputs in enumerate(profile.input_sets):
            here = ("profiles", index, "input_sets", row)
            expected = len(inputs) if expected is None else expected
            if len(inputs) != expected:
                message = f"this input set has {len(inputs)} inputs, and the first has {expected}"
                yield error("unequal-input-sets", message, here)
            names = set()
            for column, tensor in enumerate(inputs):
                if tensor.name is not None and tensor.name in names:
                    message = f"an earlier input of this set is called {quoted(tensor.name)}"
                    yield warning("repeated-input", message, (*here, column, "name"))
                names.add(tensor.name)
                if 0 in tensor.shape:
                    hint = "a name, such as batch, keeps a dimension dynamic"
                    yield warning(
                        "bad-shape",
                        "a size of 0 leaves the tensor empty",
                        (*here, column, "shape"),
                        hint=hint,
                    )
                if tensor.dtype in OFFSET_RANGES or tensor.scale is not None or tensor.offset is not None:
                    yield from _quantisation(tensor, (*here, column))


def _signature(inputs: tuple[Input, ...]) -> Hashable:
    """Equal for input sets that take the same calls, whatever their dimensions are called."""
    numbers: dict[str, int] = {}
    signature: list[Hashable] = []
    for tensor in inputs:
        shape = tensor.shape
        if str in map(type, shape):
            shape = tuple(
                numbers.setdefault(s, -1 - len(numbers)) if isinstance(s, str) else s for s in shape
            )
        signature += (tensor.dtype, tensor.scale, tensor.offset, shape)
    return tuple(signature)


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
