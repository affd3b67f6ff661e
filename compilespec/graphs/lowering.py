"""The `lower` stage's settings and outcomes, for a model of any format."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from compilespec.core.report import Evidence, Outcome
from compilespec.model.graph import Model, TensorType
from compilespec.model.uses import computed_types, convertible, kept_by
from compilespec.model.wording import count_of
from compilespec.runtime.jobs import Reads
from compilespec.spec.sections import Precision

LOWER = Reads("precision.compute", "precision.keep_io_types", "precision.clip", "precision.keep_fp32")


@dataclass
class Changes:
    """What applying a precision did to a graph."""

    lowered: int = 0  # values that are now in 16 bits
    clipped: int = 0
    ports: int = 0  # inputs and outputs that have another type
    kept: dict[int, set[int]] = field(default_factory=dict)  # for each operator, the entries that kept it


def outcomes_of(
    precision: Precision, changes: Changes, types: Collection[str], evidence: Evidence = "changed"
) -> Iterator[Outcome]:
    """Reports on each setting of `precision`. `types` are those that the operators compute in."""
    compute, path = precision.compute, ("precision", "compute")
    traced = min({"float16", "bfloat16"}.intersection(types), default=None)
    if changes.lowered:
        yield Outcome(path, compute, evidence)
    elif compute in types or (compute == "float32" and traced is None):
        yield Outcome(path, compute, "read-back" if evidence == "changed" else evidence)
    elif traced is not None:
        yield Outcome(path, traced, "read-back", "the model was traced in that type")
    else:
        yield Outcome(path, note="no float32 operator is left to convert")

    path = ("precision", "keep_io_types")
    if changes.ports or precision.keep_io_types:
        yield Outcome(path, not changes.ports, "read-back" if evidence == "changed" else evidence)
    else:
        yield Outcome(path, note="no input or output is converted from float32")

    path = ("precision", "clip")
    yield Outcome(path, True, evidence) if changes.clipped else Outcome(path, note="nothing is made float16")

    path, idle = ("precision", "keep_fp32"), "it selects no operator that computes with float32 values"
    if changes.kept:
        entries = [precision.keep_fp32[entry] for entry in sorted(set().union(*changes.kept.values()))]
        yield Outcome(path, entries, evidence, f"{count_of(len(changes.kept), 'operator')} kept", idle)
    else:
        yield Outcome(path, note=idle, idle=idle if precision.keep_fp32 and compute != "float32" else "")


def types_to_report(model: Model, precision: Precision) -> Collection[str]:
    """Gives the types that the report compares with `precision.compute`.

    An ONNX file is often published in float16, and the default spec asks nothing of such operators.
    """
    return () if model.format == "onnx" and precision.compute == "float32" else computed_types(model)


def foresee(model: Model, precision: Precision) -> Iterator[Outcome]:
    """Predicts the outcomes of `lower` from the model's description. The rest are left unfinished."""
    changes = Changes()
    if precision.compute != "float32":
        uses = convertible(model)
        changes.kept = kept_by(precision.keep_fp32, uses)
        ports = (port for port in (*model.inputs, *model.outputs) if isinstance(port.type, TensorType))
        floats = [port.name for port in ports if port.type.dtype == "float32"]  # type: ignore[union-attr]
        changes.ports = 0 if precision.keep_io_types else len(floats)
        returned_weights = {weight.input for weight in model.weights}.intersection(floats)
        changes.lowered = len(uses) - len(changes.kept) + changes.ports + len(returned_weights)
        changes.clipped = changes.lowered if precision.clip and precision.compute == "float16" else 0
    return outcomes_of(precision, changes, types_to_report(model, precision), "unfinished")
