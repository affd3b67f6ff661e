"""Rules for the entries of `blocklist`, `keep_fp32` and `keep_float`."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator

from compilespec.core.diagnostics import Diagnostic, at, error, quoted, warning
from compilespec.core.keypath import KeyPath
from compilespec.core.suggest import is_near_miss, nearest
from compilespec.spec.ops import (
    NAMESPACES,
    catalogue,
    is_catalogued,
    is_op_name,
    joined_ops_hint,
    onnx_catalogue,
    split_op,
)
from compilespec.spec.scopes import Spec, written
from compilespec.spec.selectors import Selector, glob_covers, node_covers

# These bound the work on an enormous list. Past them, a name gets no suggestion and a glob covers nothing.
_MOST_SUGGESTIONS = 200
_MOST_GLOBS = 50


def names(spec: Spec) -> Iterator[Diagnostic]:
    yield from (fault for fault, is_typo in _op_faults(spec) if is_typo)
    for path, selectors in selector_lists(spec):
        for index, selector in enumerate(selectors):
            yield from _pattern_faults(selector, (*path, index))


def stray_ops(spec: Spec) -> Iterator[Diagnostic]:
    return (fault for fault, is_typo in _op_faults(spec) if not is_typo)


def redundancy(spec: Spec) -> Iterator[Diagnostic]:
    for path, selectors in selector_lists(spec):
        listed = {_conditions(selector): selector for selector in selectors}
        module_globs = list(dict.fromkeys(each.module for each in selectors if "*" in (each.module or "")))
        node_globs = list(dict.fromkeys(each.node for each in selectors if "*" in (each.node or "")))
        seen = set()
        for index, selector in enumerate(selectors):
            own = _conditions(selector)
            wider = _wider_conditions(selector, module_globs[:_MOST_GLOBS], node_globs[:_MOST_GLOBS])
            if own in seen:
                yield warning("repeated-selector", f"{selector} is listed twice", (*path, index))
            elif cover := next((listed[each] for each in wider if each != own and each in listed), None):
                yield warning("covered-selector", f"{cover} already covers this entry", (*path, index))
            seen.add(own)


def selector_lists(spec: Spec) -> Iterator[tuple[KeyPath, tuple[Selector, ...]]]:
    yield ("fusion", "blocklist"), spec.fusion.blocklist
    yield from written(spec, "precision", "keep_fp32")
    yield from written(spec, "quantization", "keep_float")


def _op_faults(spec: Spec) -> Iterator[tuple[Diagnostic, bool]]:
    suggestions = itertools.count()
    for path, selectors in selector_lists(spec):
        for index, selector in enumerate(selectors):
            if selector.op is None or is_catalogued(selector.op):
                continue
            if found := _op_fault(selector.op, suggest=next(suggestions) < _MOST_SUGGESTIONS):
                here = (*path, index) if selector == Selector(op=selector.op) else (*path, index, "op")
                yield at(here, found[0]), found[1]


@functools.lru_cache(maxsize=2 * _MOST_SUGGESTIONS)
def _op_fault(name: str, suggest: bool) -> tuple[Diagnostic, bool] | None:
    """Says what is wrong with an op's name, and whether it is a typo for a known op."""
    if not is_op_name(name):
        hint = _naming_hint(name) if suggest else None
        return error("bad-op-name", f"{quoted(name)} is not an op name", hint=hint), False
    op = split_op(name)[0]
    namespace, _, bare = op.partition("::")
    if namespace == "onnx":
        return _uncatalogued(name, "ONNX", "onnx::", _onnx_names() if suggest else ())
    if namespace != "aten":
        if namespace not in NAMESPACES and is_near_miss(namespace, "aten") and f"aten::{bare}" in catalogue():
            message = f"there is no namespace {quoted(namespace)}"
            return error("misspelt-op", message, hint=f"did you mean aten::{bare}?"), True
        return None
    if op not in catalogue():
        return _uncatalogued(name, "torch", "aten::", _bare_names() if suggest else ())
    overloads = catalogue()[op]
    listing = f"its overloads are {', '.join(overloads)}"
    return _uncatalogued(name, "torch", f"{op}.", overloads if suggest else (), listing)


def _uncatalogued(
    name: str, library: str, prefix: str, choices: tuple[str, ...], hint: str | None = None
) -> tuple[Diagnostic, bool]:
    """Looks among `choices` for the word that follows `prefix` in the name."""
    word = name.removeprefix(prefix).partition(".")[0]
    if match := nearest(word, choices):
        hint = f"did you mean {prefix}{match}?"
        if is_near_miss(word, match):
            return error("misspelt-op", f"{library} has no {name}", hint=hint), True
    message = f"{quoted(name)} is not in the catalogue, but a newer {library} may have it"
    return warning("unfamiliar-op", message, hint=hint), False


@functools.cache
def _bare_names() -> tuple[str, ...]:
    return tuple(op.removeprefix("aten::") for op in catalogue())


@functools.cache
def _onnx_names() -> tuple[str, ...]:
    return tuple(op.removeprefix("onnx::") for op in onnx_catalogue() if op.startswith("onnx::"))


def _naming_hint(name: str) -> str:
    if hint := joined_ops_hint(name):
        return hint
    last = re.split(r"[.:]", name.strip(".:"))[-1]
    op = nearest(last, _bare_names(), cutoff=0.85)
    options = [f"aten::{op} for the op"] if op else []
    if last in _onnx_names():
        options.append(f"onnx::{last} for ONNX's op")
    if name.startswith("/"):
        return f"write {Selector(node=name[:1000])} for an ONNX node"
    if last[:1].isupper() and last.isidentifier():
        options.append(f"{{module_class: {last}}} for a class")
    if "*" in name or "," in name:
        return "an entry names one op, with no wildcard; `module` and `node` take globs"
    if not options:
        return "write an op as aten::add or torch.ops.NAMESPACE.OP, and a module as {module: PATH}"
    return f"write {', or '.join(options)}"


def _pattern_faults(selector: Selector, path: KeyPath) -> Iterator[Diagnostic]:
    if selector.module and re.search(r"[\[\]?/\\]|^\.|\.\.|\.$", selector.module):
        hint = "write it with dots, as in encoder.block.0, and with no wildcard but * and **"
        yield error(
            "bad-selector", f"{quoted(selector.module)} is not a module path", (*path, "module"), hint=hint
        )
    if selector.module_class and not re.fullmatch(r"[\w.<>]+", selector.module_class):
        message = f"{quoted(selector.module_class)} is not a class name; module_class takes no wildcard"
        yield error("bad-selector", message, (*path, "module_class"))


def _conditions(selector: Selector) -> tuple[str | None, ...]:
    return selector.op, selector.module, selector.module_class, selector.node


def _wider_conditions(
    selector: Selector, module_globs: list[str | None], node_globs: list[str | None]
) -> Iterator[tuple[str | None, ...]]:
    """The conditions of every selector that matches at least what this one does."""
    op, module, module_class, node = _conditions(selector)
    segments = module.split(".") if module else []
    ancestors = [".".join(segments[:length]) for length in range(1, len(segments) + 1)]
    return itertools.product(
        dict.fromkeys([None, op and split_op(op)[0], op]),
        [None, *ancestors, *_globs_over(module, module_globs, glob_covers)],
        dict.fromkeys([None, module_class and module_class.rpartition(".")[2], module_class]),
        dict.fromkeys([None, node, *_globs_over(node, node_globs, node_covers)]),
    )


def _globs_over(
    pattern: str | None, globs: list[str | None], covers: Callable[[str, str], bool]
) -> list[str]:
    # A glob's `*` stands in for the pattern's own `*`, but not for its `**`.
    if pattern is None or "**" in pattern:
        return []
    return [glob for glob in globs if glob and covers(glob, pattern)]
