"""Rules of a spec against a model. Each takes the spec, the model and the plan, and is listed here."""

from compilespec.core.diagnostics import Diagnostic
from compilespec.model.checks import axes, fp16, fusion, inputs, onnx_limits, selectors, tracing
from compilespec.model.graph import Model
from compilespec.model.plan import Plan, make_plan
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.rules.purposes import Purpose, findings

RULES = (
    tracing.training_mode,
    tracing.guards,
    selectors.blocklist,
    fusion.indices,
    selectors.kept_in_float,
    inputs.signatures,
    inputs.names,
    inputs.outputs,
    axes.sizes,
    tracing.devices,
    onnx_limits.ports,
    onnx_limits.bfloat16,
    fp16.ranges,
)


def check_model(
    spec: CompileSpec, model: Model, purpose: Purpose = "validate", plan: Plan | None = None
) -> list[Diagnostic]:
    """Checks the spec against the model. A fault is listed once, even if several profiles inherit it."""
    plan = plan or make_plan(model, spec.fusion)
    return list(dict.fromkeys(findings(RULES, purpose, spec, model, plan)))
