"""Selectors that match no operator, and what to write instead."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from compilespec.core.diagnostics import Diagnostic, error, quoted, warning
from compilespec.core.keypath import KeyPath
from compilespec.core.suggest import is_near_miss
from compilespec.model.checks.names import ModelNames
from compilespec.model.checks.op_forms import other_forms
from compilespec.model.checks.spans import short_name
from compilespec.model.graph import Model, Node
from compilespec.model.plan import Plan
from compilespec.model.wording import list_selectors, list_some, selectors_for
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.ops import NAMESPACES, is_catalogued, is_op_name, joined_ops_hint, split_op
from compilespec.spec.rules.purposes import except_for
from compilespec.spec.scopes import written
from compilespec.spec.selectors import Selector, matcher

_LABELS = {"module": "module", "module_class": "module class", "node": "node", "op": "op"}
_MOST_EXPLAINED = 25  # in each list; an explanation searches the whole model
_SEE_INSPECT = "`compilespec inspect MODEL` lists the model's ops and modules"


def blocklist(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    return selector_faults(spec.fusion.blocklist, model, ("fusion", "blocklist"))


@except_for(plan="skip")
def kept_in_float(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    for setting in (("precision", "keep_fp32"), ("quantization", "keep_float")):
        for path, selectors in written(spec, *setting):
            yield from selector_faults(selectors, model, path)


def selector_faults(selectors: Sequence[Selector], model: Model, path: KeyPath) -> Iterator[Diagnostic]:
    if not selectors:
        return
    names = ModelNames(model)
    idle = {index: _conditions(selectors[index]) for index in _unmatched(selectors, names.operators)}
    for index, selector in enumerate(selectors if model.why_lost else ()):
        reasons = (model.why_lost(*each, index not in idle) for each in _conditions(selector).items())  # type: ignore[misc]
        if why := next(filter(None, reasons), None):
            idle.pop(index, None)
            hint = "select by module, or in the graph that torch.export gives"
            yield error(
                "selector-lost",
                f"this selector cannot be applied to this graph: {why}",
                (*path, index),
                hint=hint,
            )
    singles = list({condition for conditions in idle.values() for condition in conditions.items()})
    alone = [Selector(**{key: value}) for key, value in singles]
    nowhere = {singles[index] for index in _unmatched(alone, names.operators)}
    one_of_each_op = list({node.target: node for node in names.operators}.values())
    recorded = _recorded(names.operators)
    for count, (index, conditions) in enumerate(idle.items()):
        here, is_explained = (*path, index), count < _MOST_EXPLAINED
        key = next((key for key, value in conditions.items() if (key, value) in nowhere), None)
        operators = names.operators if is_explained else one_of_each_op
        if unrecorded := _unrecorded(conditions, key, model, recorded, here):
            yield unrecorded
        elif key == "op" and (absent := _absent_op(conditions, operators, model, here)):
            yield absent if is_explained else dataclasses.replace(absent, hint=None)
        elif not is_explained:
            yield error("no-match", "this selector matches no operator", here, hint=_SEE_INSPECT)
        elif key is None:
            yield _never_together(conditions, operators, here)
        else:
            yield _unknown_name(key, conditions, names, here)


def _conditions(selector: Selector) -> dict[str, str]:
    return {key: value for key in _LABELS if (value := getattr(selector, key)) is not None}


def _unmatched(selectors: Sequence[Selector], operators: Sequence[Node]) -> list[int]:
    matching = matcher(selectors)
    matched = {index for node in operators for index in matching(node)} if selectors else set()
    return [index for index in range(len(selectors)) if index not in matched]


def _matching(conditions: dict[str, str], operators: Sequence[Node]) -> list[Node]:
    if not conditions:
        return list(operators)
    selector = Selector(**conditions)
    return [node for node in operators if selector.matches(node)]


def _without(key: str, conditions: dict[str, str]) -> dict[str, str]:
    return {other: value for other, value in conditions.items() if other != key}


def _write(alternatives: Iterable[dict[str, str]], rest: dict[str, str]) -> str:
    listed = list_selectors(rest | conditions for conditions in alternatives)
    return f"write {listed}" if listed else _SEE_INSPECT


def _recorded(operators: Sequence[Node]) -> set[str]:
    """Says which selector keys can match, as a model's file need not record modules, classes or aten ops."""
    has = {
        "module": any(node.modules for node in operators),
        "module_class": any(name for node in operators for _, name in node.modules),
        "op": any(node.origin.startswith("aten::") or not node.is_onnx for node in operators),
    }
    return {key for key, is_there in has.items() if is_there}


def _unrecorded(
    conditions: dict[str, str], key: str | None, model: Model, recorded: set[str], path: KeyPath
) -> Diagnostic | None:
    if key in (None, "node", *recorded):
        return None
    if key == "op" and (model.format != "onnx" or not conditions["op"].startswith("aten::")):
        return None
    if key == "op":
        name = split_op(conditions["op"])[0].removeprefix("aten::")
        like = [{"op": node.op} for _, node in model.graph.walk() if short_name(node) == name]
        what, hint = "aten ops", _write(like, _without("op", conditions))
    elif "module" in recorded:
        what, hint = "classes", "select by module, by op or by node"
    else:
        what, hint = "modules at all", "select by op or by node"
    return error(
        "no-match", f"this selector matches no operator: the model records no {what}", path, hint=hint
    )


def _unknown_name(key: str, conditions: dict[str, str], names: ModelNames, path: KeyPath) -> Diagnostic:
    name = conditions[key]
    message = f"this selector matches no operator: the model has no {_LABELS[key]} {quoted(name)}"
    if key == "op" and (hint := joined_ops_hint(name)):
        return error("no-match", message, path, hint=hint)
    if (explanation := names.explain(key, name)) is None:
        return error("no-match", message, path, hint=_SEE_INSPECT)
    found, meaning = explanation
    if found == name:
        message = f"this selector matches no operator: {quoted(name)} is {meaning.what}"
    else:
        message += f"; the nearest name is {quoted(found)}, {meaning.what}"
    return error("no-match", message, path, hint=_write(meaning.selectors, _without(key, conditions)))


def _absent_op(
    conditions: dict[str, str], operators: Sequence[Node], model: Model, path: KeyPath
) -> Diagnostic | None:
    """Warns of a real op that the model lacks. It is no error, as a spec may serve several models."""
    written, rest = conditions["op"], _without("op", conditions)
    if not is_op_name(written):
        return None
    if other_form := _other_form(written, _matching(rest, operators)):
        what, alternatives = other_form
        return warning(
            "absent-op", f"the model has no {written}, only {what}", path, hint=_write(alternatives, rest)
        )
    if _is_real(written, operators, model):
        message = f"the model has no {written}, so this selector has no effect"
        return warning("absent-op", message, path, hint="remove it, unless the spec serves other models too")
    return None


def _is_real(written: str, operators: Sequence[Node], model: Model) -> bool:
    op, _ = split_op(written)
    if op.startswith("aten::") or model.format == "onnx":
        return is_catalogued(written)
    # There is no catalogue of torch's other ops, so one of them is trusted unless it looks like a slip.
    namespace = op.rpartition("::")[0]
    is_typo = any(is_near_miss(op, present) for present in {node.op for node in operators})
    return namespace in ("", *NAMESPACES) and not is_typo


def _other_form(written: str, operators: Sequence[Node]) -> tuple[str, list[dict[str, str]]] | None:
    op, _ = split_op(written)
    if overloads := list(dict.fromkeys(node.target for node in operators if node.op == op)):
        return f"other overloads: {list_some(overloads)}", [{"op": target} for target in overloads]
    form = next(other_forms(op, operators), None)
    if form is None:
        return None
    ops = list(dict.fromkeys(node.op for node in form.nodes))
    # Where those ops also do other work, only their place tells the right ones apart.
    is_exact = sum(node.op in ops for node in operators) == len(form.nodes)
    alternatives = [{"op": op} for op in ops] if is_exact else selectors_for(form.nodes)
    return f"{form.description}: {list_some(ops)}", alternatives


def _never_together(conditions: dict[str, str], operators: Sequence[Node], path: KeyPath) -> Diagnostic:
    message = "this selector matches no operator: each condition holds somewhere, but never all of them"
    if "op" in conditions:
        rest = _without("op", conditions)
        there = _matching(rest, operators)
        if other_form := _other_form(conditions["op"], there):
            what, alternatives = other_form
            message = f"this selector matches no operator: that part of the model has only {what}"
            return error("no-match", message, path, hint=_write(alternatives, rest))
        if there:
            message += f"; that part of the model has {list_some(node.op for node in there)}"
    anchor = "op" if "op" in conditions else list(conditions)[-1]
    places = selectors_for(_matching({anchor: conditions[anchor]}, operators))
    return error("no-match", message, path, hint=f"{conditions[anchor]} is at {list_selectors(places)}")
