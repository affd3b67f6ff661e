"""The public surface. A line of `public_api.txt` may be added, but never changed or removed."""

import inspect
import subprocess
import sys

import click
import pytest

import compilespec
from compilespec.accuracy.evaluation import Comparison
from compilespec.cli.main import main
from compilespec.core.load.origins import Origin
from compilespec.core.report import Row
from compilespec.tuning.bisect import Culprit
from compilespec.tuning.result import EditedSpec, Finding, Peak
from support.faults import ROOT

UNDOCUMENTED = {
    *(
        f"compilespec.{cls}.{name}"
        for cls in ("Tuning", "Search", "Bisection")
        for name in ("given", "reasons")
    ),
    *(
        f"compilespec.Evaluation.{name}"
        for name in ("origin", "is_stored", "is_excused", "is_binding", "skipped")
    ),
    *(f"Comparison.{name}" for name in ("built_in", "relative")),
}
# Of these, which the checks use too, only some members are public.
ONLY = {
    "compilespec.Node": ("name", "target", "modules"),
    "compilespec.Model": ("graph", "inputs", "outputs", "format"),
    "compilespec.Plan": ("groups", "left_out"),
}


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {position}"
        need = "required" if parameter.default is parameter.empty else "optional"
        yield f"{name}({parameter.name}) {place}, {need}"


def class_surface(label, cls):
    is_format = issubclass(cls, compilespec.Settings) and cls is not compilespec.Settings
    fields = getattr(cls, "__dataclass_fields__", {})
    if fields and not is_format:  # A format's keys are held by its schema.
        yield from (f"{label}.{name}" for name in fields if not name.startswith("_"))
    members = vars(cls) | (vars(EditedSpec) if issubclass(cls, EditedSpec) else {})
    for member, attribute in members.items():
        if not member.startswith("_") and member not in fields:
            yield f"{label}.{member}"
            if inspect.isroutine(attribute):
                yield from parameters(f"{label}.{member}", getattr(cls, member))


def python_surface():
    for module in (compilespec, compilespec.glow, compilespec.testing):
        for name in module.__all__:
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            yield label
            if inspect.isfunction(value):
                yield from parameters(label, value)
            elif label in ONLY:
                yield from (
                    f"{label}.{each}" for each in ONLY[label] if each in (*dir(value), *value.__annotations__)
                )
            elif inspect.isclass(value):
                yield from class_surface(label, value)
    for returned in (Origin, Row, Finding, Peak, Culprit, Comparison):  # Not exported, but handed out.
        yield from class_surface(returned.__name__, returned)


def command_surface(command, label):
    yield label
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            choices = getattr(parameter.type, "choices", [""])
            yield from (f"{label} {flag} {choice}".strip() for flag in parameter.opts for choice in choices)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from command_surface(command.get_command(context, name), f"{label} {name}")


def test_the_public_surface_is_the_recorded_one():
    recorded = set((ROOT / "tests/data/public_api.txt").read_text().splitlines())
    current = {*python_surface(), *command_surface(main, "$ compilespec")} - UNDOCUMENTED
    loosened = {line.replace(", optional", ", required") for line in current}
    assert recorded - current - loosened == set(), "this breaks programs written against a release"
    assert current - recorded == set(), "if this is to be public for good, document it and record it"


def imported_by(code):
    script = f"import sys, compilespec; {code}; print(*{{name.partition('.')[0] for name in sys.modules}})"
    return set(
        subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "examples", text=True).split()
    )


def test_each_step_imports_only_what_it_needs():
    frameworks = {"torch", "onnx", "onnxruntime", "openvino"}
    assert not imported_by("pass") & {"pydantic", "yaml"}
    assert not imported_by("compilespec.load('spec.yaml')") & {
        *frameworks,
        "numpy",
        "jsonschema",
        "click",
        "rich",
    }
    assert not imported_by("compilespec.validate('spec.yaml', 'model.pt2')") & {*frameworks, "numpy"}


def test_serving_a_build_imports_nothing_that_reads_or_edits_a_model():
    pytest.importorskip("onnxruntime")
    folder = ROOT / "tests/data/released/builds/v1/onnxruntime"
    unwanted = {
        "compilespec.tuning",
        "compilespec.compiler",
        "compilespec.graphs",
        "compilespec.model.checks",
        "compilespec.model.readers.opening",
    }
    assert imported_by(f"compilespec.launch({str(folder)!r}); assert not {unwanted} & sys.modules.keys()")


def test_a_report_shows_no_value_in_force_where_it_has_none():
    rows = [Row("a", 2, None, "passed"), Row("b", None, None, "confirmed"), Row("c", 2, 1, "substituted")]
    assert repr(compilespec.Report(rows)).splitlines() == [
        "setting  requested  in force  status       note",
        "a        2          -         passed",
        "b        null       null      confirmed",
        "c        2          1         substituted",
    ]


def test_a_printed_report_shortens_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    near, far = str(tmp_path / "a.onnx"), str(tmp_path.parent / ("long" * 9) / "b.onnx")
    report = compilespec.Report(Row("model", each, each, "confirmed") for each in (near, far))
    assert [line.split()[1:3] for line in repr(report).splitlines()[1:]] == [
        ["a.onnx"] * 2,
        [".../b.onnx"] * 2,
    ]
