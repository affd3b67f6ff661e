"""Choosing operators. One matcher serves validation, planning and launching."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Annotated, Protocol, Self

from pydantic import AfterValidator, model_validator

from compilespec.core.declare.dynamic import plain
from compilespec.core.declare.fields import setting
from compilespec.core.diagnostics import SpecError, error
from compilespec.core.settings import Settings
from compilespec.spec.globs import name_covers
from compilespec.spec.ops import canonical_op, split_op

_LONGEST = 1000
_FEW = 4  # selectors, which are quicker to try than to look up


class Operator(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def target(self) -> str: ...

    @property
    def selected_as(self) -> str: ...

    @property
    def wrapped_target(self) -> str | None: ...

    @property
    def modules(self) -> tuple[tuple[str, str], ...]:
        """The path and qualified class of each module that it runs in, outermost first."""


class Selector(Settings):
    """Operators that meet every condition given. Plain text is short for `op`."""

    shorthand = "op"

    op: Annotated[str, AfterValidator(canonical_op)] | None = setting(
        None, doc="An op such as aten::add or onnx::MatMul, or one overload, such as aten::add.Tensor."
    )
    module: str | None = setting(
        None,
        doc="A module's path, with its descendants. `*` stays within a segment, and `**` crosses them.",
        min_length=1,
        max_length=_LONGEST,
    )
    module_class: str | None = setting(
        None, doc="The class, short or qualified, of the module whose own forward calls the op.", min_length=1
    )
    node: str | None = setting(
        None, doc="A node's name in the exported graph. Takes `*`.", min_length=1, max_length=_LONGEST
    )

    @model_validator(mode="after")  # With `__post_init__`, each save would look for derived values.
    def _has_a_condition(self) -> Self:
        if (self.op, self.module, self.module_class, self.node) == (None,) * 4:
            raise SpecError(error("bad-selector", "a selector needs op, module, module_class or node"))
        return self

    def matches(self, operator: Operator) -> bool:
        modules = operator.modules or (("", ""),)
        return (
            (
                self.op is None
                or op_covers(self.op, operator.selected_as or operator.target)
                or op_covers(self.op, operator.wrapped_target or "")
            )
            and (self.node is None or node_covers(self.node, operator.name))
            and (self.module_class is None or class_covers(self.module_class, modules[-1][1]))
            and (self.module is None or any(glob_covers(self.module, path) for path, _ in modules))
        )

    def __str__(self) -> str:
        from compilespec.core.text.writing import flow_yaml

        return self.op if self.op and self == Selector(op=self.op) else flow_yaml(plain(self))


def matcher(selectors: Sequence[Selector]) -> Callable[[Operator], list[int]]:
    """A function from an operator to the positions of the selectors that match it.

    Trying every selector on every operator would take the square of the time. So each is filed under the
    rarest of the marks that its operators must bear, and is tried only on those that bear it.
    """
    if len(selectors) <= _FEW:
        return lambda operator: [
            position for position, each in enumerate(selectors) if each.matches(operator)
        ]
    marks = [_required_marks(selector) for selector in selectors]
    counts = Counter(mark for each in marks for mark in each)
    filed: dict[tuple[str, str], list[int]] = defaultdict(list)
    for position, required in enumerate(marks):
        filed[min(required, key=counts.__getitem__, default=("", ""))].append(position)
    keys = {key for key, _ in filed}

    @functools.cache
    def filed_under(key: str, name: str) -> list[int]:
        found = _trigrams(f"\n.{name}.") if key in ("module", "node") else [name]
        return [position for mark in found for position in filed.get((key, mark), ())]

    def matching(operator: Operator) -> list[int]:
        names = [("", ""), ("node", operator.name)]
        names += [
            ("op", split_op(op)[0])
            for op in (operator.selected_as or operator.target, operator.wrapped_target)
            if op
        ]
        names += [("module", path) for path, _ in operator.modules]
        names += [("module_class", name.rpartition(".")[2]) for _, name in operator.modules[-1:]]
        candidates = {position for key, name in names if key in keys for position in filed_under(key, name)}
        return [position for position in sorted(candidates) if selectors[position].matches(operator)]

    return matching


def _required_marks(selector: Selector) -> list[tuple[str, str]]:
    marks = []
    for key, pattern in (("module", selector.module), ("node", selector.node)):
        literals = f"\n.{pattern}.".split("*") if pattern else ()
        marks += [(key, mark) for literal in literals for mark in _trigrams(literal)]
    if selector.module_class is not None:
        marks.append(("module_class", selector.module_class.rpartition(".")[2]))
    if selector.op is not None:
        marks.append(("op", split_op(selector.op)[0]))
    return marks


def _trigrams(text: str) -> list[str]:
    return [text[start : start + 3] for start in range(len(text) - 2)]


def op_covers(op: str, target: str) -> bool:
    if op == target:
        return True
    (name, overload), (target_name, target_overload) = split_op(op), split_op(target)
    return name == target_name and overload in (None, target_overload or "default")


def class_covers(name: str, qualified: str) -> bool:
    # torch records where a class is defined, while people know it by where it is exported.
    if name.startswith(("torch.nn.", "nn.")) and qualified.startswith("torch.nn.modules."):
        name = name.rpartition(".")[2]
    return qualified == name or qualified.endswith(f".{name}")


def node_covers(pattern: str, name: str) -> bool:
    """Whether the pattern matches a node's name. Dots in an ONNX node's name separate nothing."""
    return name_covers(pattern, name) if "." in name else glob_covers(pattern, name)


@functools.lru_cache(maxsize=2**16)
def glob_covers(pattern: str, path: str) -> bool:
    """Whether the pattern matches `path` or an ancestor of it."""
    if "*" not in pattern or not path:
        return path == pattern or path.startswith(f"{pattern}.") or pattern == "**"
    # Following every possible position at once cannot backtrack, as a regular expression would.
    ends = {0}
    for token in re.findall(r"(?<![^.])\*\*\.|\*+|[^*]+", pattern):
        first = min(ends, default=len(path) + 1)
        if token == "**.":
            ends |= {end + 1 for end in range(first, len(path)) if path[end] == "."}
        elif token == "*":
            ends = {end for start in ends for end in range(start, f"{path}.".index(".", start) + 1)}
        elif token.startswith("*"):
            ends = set(range(first, len(path) + 1))
        else:
            ends = {start + len(token) for start in ends if path.startswith(token, start)}
    return any(end == len(path) or path[end] == "." for end in ends)
