"""Rules for `axes`."""

import itertools
from collections.abc import Collection, Iterator

from compilespec.core.diagnostics import Diagnostic, error, quoted
from compilespec.core.keypath import KeyPath
from compilespec.core.suggest import did_you_mean
from compilespec.spec.scopes import Spec, input_set_places
from compilespec.spec.sections import Axis


def order(spec: Spec) -> Iterator[Diagnostic]:
    for path, axis in _written(spec):
        sizes = [(key, size) for key in ("min", "typical", "max") if (size := getattr(axis, key)) is not None]
        for (smaller, low), (larger, high) in itertools.pairwise(sizes):
            if low > high:
                yield error("min-above-max", f"{low} is above {larger}, {high}", (*path, smaller))


def names(spec: Spec, own_names: Collection[str] | None = None) -> Iterator[Diagnostic]:
    """Reports axes that name no dimension. `own_names` are the model's own, or None without a model."""
    if not (written := list(_written(spec))):
        return
    named: dict[int | None, list[Collection[str] | None]] = {}
    for index, _, inputs in input_set_places(spec):
        sizes = [size for each in inputs or () for size in each.shape if isinstance(size, str)]
        named.setdefault(index, []).append(own_names if inputs is None else sizes)
    for path, _ in written:
        found = named[int(path[1])] if path[0] == "profiles" else [*itertools.chain(*named.values())]
        known = list(dict.fromkeys(name for each in found for name in each or ()))
        if None not in found and path[-1] not in known:
            hint = did_you_mean(str(path[-1]), known) or (
                f"the names are {', '.join(known)}"
                if known
                else "name it in an input's shape, as in [batch, 8]"
            )
            yield error("unknown-axis", f"no dynamic dimension is called {quoted(path[-1])}", path, hint=hint)


def _written(spec: Spec) -> Iterator[tuple[KeyPath, Axis]]:
    yield from ((("axes", name), axis) for name, axis in spec.axes.items())
    for index, profile in enumerate(spec.profiles):
        yield from ((("profiles", index, "axes", name), axis) for name, axis in profile.axes.items())
