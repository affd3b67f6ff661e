"""What an exporter recorded of where a node came from."""

import functools
import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

from compilespec.spec.ops import canonical_op, is_op_name

_PREFIX = "pkg.torch.onnx."
_QUOTED = re.compile(r"'([^']*)'")
_DEEPEST = 64  # modules


class NodeOrigin(NamedTuple):
    modules: tuple[tuple[str, str], ...] = ()  # (path, qualified class or ""), outermost first
    op: str = ""  # the aten op, or else the function, that it is a part of
    stack_trace: str = ""


def read_origin(name: str, metadata: Mapping[str, str], caller: NodeOrigin | None) -> NodeOrigin:
    """Reads a node's modules and aten op. In a function, `caller` is the origin of the function's call."""
    paths = _QUOTED.findall(metadata.get(f"{_PREFIX}name_scopes", ""))
    classes = _QUOTED.findall(metadata.get(f"{_PREFIX}class_hierarchy", ""))
    if classes and len(paths) == len(classes):  # The last of each is the operator's own.
        op = canonical_op(classes[-1].removesuffix(".default"))
        modules = tuple(zip(paths[:-1], classes[:-1], strict=True))
        return NodeOrigin(modules, op if is_op_name(op) else "", metadata.get(f"{_PREFIX}stack_trace", ""))
    return caller or NodeOrigin(_modules_in(name.rpartition("/")[0]) if name.startswith("/") else ())


@functools.lru_cache(maxsize=1024)
def _modules_in(scope: str) -> tuple[tuple[str, str], ...]:
    """Reads module paths from a node's name, where `layer1.0.conv` is written `/layer1/layer1.0/conv`."""
    paths, previous = [""], ""
    for segment in itertools.islice(filter(None, scope.split("/")), _DEEPEST):
        own = segment.removeprefix(f"{previous}.") if previous else segment
        paths.append(f"{paths[-1]}.{own}".lstrip("."))
        previous = segment
    return tuple((path, "") for path in paths)
