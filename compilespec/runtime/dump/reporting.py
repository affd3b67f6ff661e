"""What became of each setting in a dump."""

import os
from collections.abc import Iterator
from pathlib import Path

from compilespec.core.diagnostics import Diagnostic, quoted, warning
from compilespec.model.graph import TensorType
from compilespec.model.wording import count_of, list_some
from compilespec.runtime.dump.pt2_file import SYMBOL_PREFIX
from compilespec.runtime.dump.request import Request
from compilespec.runtime.dump.writing import Frozen
from compilespec.runtime.input_sets import io_type
from compilespec.runtime.report import Report, Row, Status, setting_row, warnings_of
from compilespec.spec.compile_spec import CompileSpec

_AT_LAUNCH = "a file can only record it, for a later launch"
_NOT_CARRIED = (
    *(("backend_options",), ("devices",), ("replicas",), ("lazy",), ("tolerance",)),
    *(
        ("fusion", key)
        for key in ("blocklist", "min_group_size", "max_group_size", "start_index", "end_index")
    ),
)
# Glow's own dump settings, and what does their job here.
_GLOW_DUMP_SETTINGS = {
    "randomize_constants": "use --randomize-weights",
    "write_without_randomize": "a dump has the true weights unless you use --randomize-weights",
    "write_to_onnx": "use -o NAME.onnx, and --randomize-weights to hide the weights",
    "onnx_zip_mode": "the extension of -o chooses the format",
    "write_onnx_to_tmp": "use -o to say where the file goes",
    "onnx_file_name_prefix": "use -o to name the file",
    "save_glow_ir_into_onnx": "use -o NAME.onnx, which holds standard operators",
    "dump_glow_dag": "use `compilespec plan --format dot`",
    "dump_final_glow_graph": "use `compilespec plan --format dot`",
    "dump_operator_inventory": "use `compilespec inspect`",
}


def make_report(frozen: Frozen) -> tuple[Report, list[Diagnostic]]:
    """The rows, and the warnings that go with them."""
    settings = Report([*_not_carried(frozen), *_precision(frozen), _input_set(frozen), *_glow(frozen)])
    # No warning for the backend: every spec must name one.
    backend = setting_row(("backend",), frozen.request.spec.backend, None, "no-effect", _AT_LAUNCH)
    rows = [backend, *settings, *_other_input_sets(frozen), _outputs(frozen), *_weights(frozen)]
    return Report(rows), [*warnings_of(settings), *_warnings(frozen)]


def file_row(request: Request, data_file: Path | None) -> Row:
    output = os.fspath(request.output)
    return Row(
        "--output", output, output, "confirmed", f"its weights are in {data_file.name}" if data_file else ""
    )


def _not_carried(frozen: Frozen) -> Iterator[Row]:
    """A default asks for nothing, so it gets no row."""
    spec, profile = frozen.request.spec, frozen.input_set.profile
    defaults = CompileSpec(backend=spec.backend)
    for path in _NOT_CARRIED:
        value = spec.value_in_force(profile, *path)
        if value != defaults.value_in_force(None, *path):
            yield setting_row(spec.path_in_force(profile, *path), value, None, "no-effect", _AT_LAUNCH)


def _precision(frozen: Frozen) -> Iterator[Row]:
    spec, profile = frozen.request.spec, frozen.input_set.profile
    precision = spec.for_profile(profile).precision
    compute, types = precision.compute, frozen.computed_types
    is_reduced = compute != "float32"

    path = spec.path_in_force(profile, "precision", "compute")
    traced_low = sorted(types & {"float16", "bfloat16"})
    if compute not in types and traced_low:
        yield setting_row(path, compute, traced_low[0], "substituted", "the model was traced in that type")
    elif compute not in types and is_reduced:
        yield setting_row(path, compute, None, "no-effect", "no float32 operator is left to convert")
    else:
        yield setting_row(path, compute, compute, "confirmed")

    for name, is_default, applies in (
        ("keep_io_types", precision.keep_io_types, is_reduced),
        ("clip", not precision.clip, compute == "float16"),
        ("keep_fp32", not precision.keep_fp32, is_reduced),
    ):
        path, value = spec.path_in_force(profile, "precision", name), getattr(precision, name)
        if applies:
            yield setting_row(path, value, value, "confirmed")
        elif not is_default:
            yield setting_row(path, value, None, "no-effect", f"precision.compute is {compute}")


def _input_set(frozen: Frozen) -> Row:
    input_set, request = frozen.input_set, frozen.request
    precision = request.spec.for_profile(input_set.profile).precision
    prefix = SYMBOL_PREFIX if request.extension == ".pt2" else ""
    inputs, notes = [], [] if input_set.entries else ["the model's own signature"]
    for port, name in zip(input_set.model.inputs, frozen.names.inputs, strict=True):
        if not isinstance(port.type, TensorType):
            continue
        shape = input_set.shapes.get(str(port.name), port.type.shape)
        sizes = (prefix + size if isinstance(size, str) else str(size) for size in shape)
        inputs.append(f"{name}: {io_type(port.type.dtype, precision)}[{', '.join(sizes)}]")
        if name != port.name:
            notes.append(f"{name} was traced as {port.name}")
    requested = str(input_set) if input_set.entries else None
    return setting_row(input_set.path, requested, ", ".join(inputs), "confirmed", ", ".join(notes))


def _other_input_sets(frozen: Frozen) -> Iterator[Row]:
    for index, profile in enumerate(frozen.request.spec.profiles):
        if index != frozen.input_set.profile:
            note = f"not in this dump; use --profile {profile.name or index}"
            yield setting_row(("profiles", index), profile.name, None, "no-effect", note)
            continue
        for number in range(len(profile.input_sets)):
            if number != frozen.request.input_set:
                note = f"not in this dump; use --input-set {number}"
                yield setting_row(("profiles", index, "input_sets", number), None, None, "no-effect", note)


def _glow(frozen: Frozen) -> Iterator[Row]:
    spec, profile = frozen.request.spec, frozen.input_set.profile
    for name, value in spec.for_profile(profile).glow.changed().items():
        note = "it is Glow's" + (f"; {_GLOW_DUMP_SETTINGS[name]}" if name in _GLOW_DUMP_SETTINGS else "")
        yield setting_row(spec.path_in_force(profile, "glow", name), value, None, "no-effect", note)


def _outputs(frozen: Frozen) -> Row:
    given = frozen.request.output_names
    actual = [name for name in frozen.names.outputs if name]
    status: Status = "substituted" if _changed_output_names(frozen) else "confirmed"
    return Row("--output-names", None if given is None else list(given), actual, status)


def _changed_output_names(frozen: Frozen) -> list[tuple[str, str]]:
    outputs = zip(frozen.input_set.model.outputs, frozen.names.outputs, strict=True)
    actual_names = (name or "a constant" for port, name in outputs if port.name)
    pairs = zip(frozen.request.output_names or (), actual_names, strict=False)
    return [(given, actual) for given, actual in pairs if given and given != actual]


def _weights(frozen: Frozen) -> Iterator[Row]:
    if redrawn := frozen.redrawn:
        note = f"{count_of(len(redrawn.changed), 'weight')} redrawn"
        if left := [*redrawn.exposed, *redrawn.kept]:
            note += f"; left as they are: {list_some(left)}"
        yield Row("--randomize-weights", True, {"kept": left}, "confirmed", note)


def _warnings(frozen: Frozen) -> Iterator[Diagnostic]:
    request, input_set = frozen.request, frozen.input_set
    rule = "names are unique" + (
        ", and in a .pt2 file only variables have them, as Python identifiers"
        if request.extension == ".pt2"
        else ""
    )
    changed = _changed_output_names(frozen)
    for port, actual in zip(input_set.model.inputs, frozen.names.inputs, strict=True):
        given = input_set.names.get(str(port.name))
        if given and given != actual and not (request.prefer_traced_names and actual == port.name):
            changed.append((given, actual))
    if changed:
        listing = list_some(f"{quoted(given)} became {actual}" for given, actual in changed)
        yield warning("renamed", f"{listing}: {rule}")
    if request.extension == ".onnx" and frozen.written_state:
        message = f"the model writes to {list_some(frozen.written_state)}, and an ONNX graph cannot"
        yield warning("state-dropped", message, hint="return the new values as outputs, or dump to .pt2")
    if frozen.redrawn and frozen.redrawn.exposed:
        message = f"{list_some(frozen.redrawn.exposed)} may be trained, but whole numbers are not redrawn"
        yield warning("weights-exposed", message, hint="dump the model from before it was quantised")
