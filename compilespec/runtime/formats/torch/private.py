"""Every name that torch marks as its own, and may change in any release. No other module imports one."""

from typing import Any

from torch import _dynamo as dynamo
from torch import _inductor as inductor
from torch._export.serde.serialize import serialize
from torch._guards import detect_fake_mode
from torch._inductor import config as inductor_config
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import PT2ArchiveWriter, load_pt2
from torch.export.pt2_archive._package import _package_exported_programs as package_programs
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

# fmt: off
__all__ = [
    "FakeTensor", "FakeTensorMode", "HigherOrderOperator", "OpOverload", "PT2ArchiveWriter",
    "detect_fake_mode", "dynamo", "inductor", "inductor_config", "load_pt2", "package_programs", "pytree",
    "serialize",
]
# fmt: on


def schema_of(op: Any) -> Any:
    return op._schema


def guards_of(program: ExportedProgram) -> list[str]:
    """The conditions on its inputs that a program holds as Python source."""
    return list(program._guards_code)


def set_guards(program: ExportedProgram, guards: list[str]) -> None:
    program._guards_code = guards


def set_range(shapes: ShapeEnv, symbol: Any, bounds: Any) -> None:
    shapes._update_var_to_range(symbol, bounds)
