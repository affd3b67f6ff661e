"""What an ONNX file can hold, but no launch can take."""

from collections.abc import Iterator

from compilespec.core.diagnostics import Diagnostic, error
from compilespec.model.effects import is_numeric
from compilespec.model.graph import Model, TensorType
from compilespec.model.plan import Plan
from compilespec.model.wording import list_some
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.rules.purposes import except_for
from compilespec.spec.scopes import launched_scopes

_BFLOAT16_OPSET = 13


@except_for(plan="skip", dump="skip")
def ports(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    others = [
        f"{port.name} ({port.type.dtype})"
        for port in model.inputs
        if isinstance(port.type, TensorType) and not is_numeric(port.type) and port.type.dtype != "string"
    ]
    if others:
        message = f"a call takes only arrays, of numbers or of text, and not {list_some(others)}"
        yield error("unsupported", message, ("backend",), hint="export the model with tensors as its inputs")


@except_for(plan="skip")
def bfloat16(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    for index in launched_scopes(spec) if 0 < model.opset < _BFLOAT16_OPSET else ():
        if spec.value_in_force(index, "precision", "compute") == "bfloat16":
            message = f"ONNX has bfloat16 from opset {_BFLOAT16_OPSET} on, and this model's is {model.opset}"
            path = spec.path_in_force(index, "precision", "compute")
            yield error("unsupported", message, path, hint="use float16, or export it with a later opset")
