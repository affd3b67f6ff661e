"""`axes` against the sizes that the model takes."""

from collections.abc import Iterator

from compilespec.core.diagnostics import Diagnostic, error
from compilespec.model.graph import Model
from compilespec.model.plan import Plan
from compilespec.model.shapes.axis_names import AxisNames
from compilespec.model.shapes.input_sets import input_sets_of
from compilespec.model.shapes.signature import broken, size_mismatches, tensor_inputs
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.rules.axes import names
from compilespec.spec.rules.purposes import except_for


@except_for(plan="skip")
def sizes(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    if not spec.axes and not any(profile.axes for profile in spec.profiles):
        return
    own = map(AxisNames(model).of, (size for each in tensor_inputs(model).values() for size in each.shape))
    yield from names(spec, [name for name in own if isinstance(name, str)])
    for input_set in input_sets_of(spec, lambda path: model):
        faults: dict[tuple[str, str], Diagnostic] = {}
        for name, index, dimension, traced in input_set.bounded:
            path = spec.path_in_force(input_set.profile, "axes", dimension)
            for key, size in vars(input_set.axes[dimension]).items():
                for each in size_mismatches(model, name, index, size, traced) if size is not None else ():
                    fault = error("input-shape", each.message, (*path, key), hint=each.hint)
                    faults.setdefault((dimension, key), fault)
        yield from faults.values()
        typical = [name for name, axis in input_set.axes.items() if axis.typical is not None]
        if typical and not faults and (message := broken(model.guards, input_set.typical | input_set.sizes)):
            path = spec.path_in_force(input_set.profile, "axes", typical[0])
            yield error("input-shape", message, (*path, "typical"), hint="write a size for which that holds")
