"""What `tune` returns, and what that shares with the results of `bisect` and `search`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from compilespec.compiler.read_files import files_read, require_unread
from compilespec.core.files import StrPath
from compilespec.core.keypath import KeyPath
from compilespec.core.save.rewriting import write_edited
from compilespec.graphs.statistics import Kind
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import require_format_name
from compilespec.spec.selectors import Selector


@dataclass(frozen=True, kw_only=True)
class EditedSpec:
    """A spec that was made from another, with the reason for each change."""

    spec: CompileSpec
    given: CompileSpec = field(repr=False, compare=False)
    reasons: Mapping[KeyPath, Sequence[str]] = field(repr=False, compare=False)

    def save(self, path: StrPath) -> None:
        """Write the file that was given, with each change under a comment that says why."""
        require_format_name(path)
        require_unread(path, files_read(self.given, in_place=True))
        write_edited(self.spec, self.given, self.reasons, path)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A new entry of `keep_fp32` or `keep_float`, explained by the worst of the operators that it selects."""

    selector: Selector
    path: str  # of the entry in the tuned spec: "precision.keep_fp32[2]"
    kind: Kind
    reason: str
    node: str
    module: str  # "" for the root, and where the model records no modules
    source: str  # "model.py:12: y = x * x", or "" where the model records none
    peak: float  # the largest magnitude that the operator read or gave; NaN for int8


@dataclass(frozen=True, kw_only=True)
class Peak:
    """The largest magnitude that one operator gave in float32, without infinities and masks."""

    layer: str
    node: str
    magnitude: float
    kept: bool  # in float32, by the tuned spec


@dataclass(frozen=True, kw_only=True)
class Tuning(EditedSpec):
    """The result of `tune`. Each error is the largest over its batches, against the reference."""

    met: bool  # on every batch, held out or not
    tolerance: float
    metric: str  # the spec's, or the name of the function that was given
    error_before: float  # on every batch
    error_before_searched: float  # on the batches that the search saw
    error_before_held_out: float | None  # on the others; None if there are none
    error_after: float  # on the batches that the search saw
    error_held_out: float | None  # on the others; None if there are none
    batches_searched: int
    batches_held_out: int
    weight_share: float | None  # of the float32 weights, by element, now in 16 or 8 bits; None without any
    operator_share: float  # of the operators that computed in float32
    findings: tuple[Finding, ...]  # in the order that the model meets them
    peaks: tuple[Peak, ...] = field(repr=False)
