"""What a traced graph assumes of its inputs' sizes. The archive's text is parsed, and never run."""

import re
from collections.abc import Iterable, Iterator, Sequence

from compilespec.model.graph import Graph, Guard, Model, Port, Ref, TensorType
from compilespec.model.shapes.symbols import (
    Expression,
    Size,
    as_linear,
    is_computable,
    parse_size,
    show,
    symbols_in,
)

# An input by its path, and perhaps one of its sizes: L['batch'].ids[0].size()[1]
_INPUT = re.compile(r"""\bL((?:\[(?:'[^']*'|"[^"]*"|\d+)\]|\.(?!size\()\w+)+)(?:\.size\(\)\[(\d{1,2})\])?""")
_OF_THE_LAYOUT = re.compile(r"\.(stride|storage_offset)\(")  # A backend is given its own.


def read_guards(code: Iterable[str], ports: Sequence[Port], graph: Graph) -> Iterator[Guard]:
    """Collects torch's guards, and the assertions in the graph, which a backend may drop."""
    for text in (each for each in code if not _OF_THE_LAYOUT.search(each)):
        condition = parse_size(_INPUT.sub(lambda found: f"({_size_at(found, ports)})", text))
        shown = _INPUT.sub(_as_in_python, text)
        if not isinstance(condition, Expression) or not is_computable(condition):
            yield Guard(shown, None)
        elif not _follows_from_the_symbols(condition):
            yield Guard(shown, condition)
    names = _axis_names(ports)
    for node in (each for each in graph.nodes if each.op == "aten::_assert_scalar"):
        asserted = graph.types.get(node.inputs[0]) if node.inputs else None
        if (
            isinstance(asserted, Expression)
            and is_computable(asserted)
            and symbols_in(asserted) <= names.keys()
        ):
            yield Guard(show(asserted, names), asserted)


def fixed_ranks(model: Model) -> Iterator[Guard]:
    """Makes guards that keep `squeeze` from a dynamic size of 1, as an ONNX value has one rank."""
    names = _axis_names(model.inputs)
    for node in (each for each in model.graph.nodes if each.op in ("aten::squeeze", "aten::squeeze_")):
        source, axes = node.argument("self"), node.argument("dim")
        tensor = model.graph.types.get(source.name) if isinstance(source, Ref) else None
        shape = tensor.shape if isinstance(tensor, TensorType) else ()
        chosen = range(len(shape)) if axes is None else axes if isinstance(axes, tuple) else (axes,)
        for size in (shape[axis] for axis in chosen if shape and isinstance(axis, int)):
            if isinstance(size, Expression) and symbols_in(size) <= names.keys():
                yield Guard(f"{show(size, names)} != 1, for {node.name}", Expression("Unequality", (size, 1)))


def _size_at(found: re.Match[str], ports: Sequence[Port]) -> str:
    steps = [re.sub(r"\W", "_", "".join(each)).lower() for each in re.findall(r"'([^']*)'|(\w+)", found[1])]
    by_name = {str(port.name).lower(): port for port in ports}
    if steps[0] == "flat_args":
        by_name = {f"flat_args_{index}": port for index, port in enumerate(ports)}
    # An argument in **kwargs may be named without them, and one that shadows a builtin with a number.
    names = ("_".join(steps), "_".join(steps[1:]), "_".join(steps) + "_1")
    port = next((by_name[name] for name in names if name in by_name), Port(None, value="?"))
    if isinstance(port.type, TensorType):
        return (
            str(port.type.shape[int(found[2])]) if found[2] and int(found[2]) < len(port.type.shape) else "?"
        )
    return str(port.value if port.type is None else port.type)


def _as_in_python(found: re.Match[str]) -> str:
    return re.sub(r"^\['([^']*)'\]", r"\1", found[1]) + (f".shape[{found[2]}]" if found[2] else "")


def _follows_from_the_symbols(condition: Expression) -> bool:
    if condition.head != "Equality":
        return False
    left, right = condition.operands
    return left == right or (as_linear(left) is not None and as_linear(left) == as_linear(right))


def _axis_names(ports: Sequence[Port]) -> dict[str, str]:
    sizes: list[tuple[Size | None, str]] = []
    for port in ports:
        if isinstance(port.type, TensorType):
            sizes += ((size, f"{port.name}.shape[{axis}]") for axis, size in enumerate(port.type.shape))
        else:
            sizes.append((port.type, str(port.name)))
    linear = ((as_linear(size), name) for size, name in reversed(sizes) if size is not None)
    return {form[0]: name if form[1:] == (1, 0) else form[0] for form, name in linear if form}
