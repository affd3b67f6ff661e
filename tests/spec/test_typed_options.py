"""A plug-in whose options are a settings class."""

import dataclasses
import pickle
from pathlib import Path
from typing import ClassVar

import pydantic
import pytest

import compilespec
from compilespec import CompileSpec, RelativePath, Settings, SpecError, SpecWarning, error, validate
from compilespec.tuning.candidates.variants import combinations, label, varied
from support.faults import ROOT

MEMBERS = {
    "bc_version": 2,
    "migrations": {1: lambda old: old.move("opt", "level").default("unroll", False)},
    "deprecated": {"optimise": "level"},
}


def check(self):
    if self.level > 3:
        yield error("too-high", "there are four levels", "level", hint="write 3")


class Tiles(Settings):
    size: int = 8


class Own(Settings):
    bc_version, migrations, deprecated = MEMBERS.values()
    level: int = 1
    unroll: bool = True
    tiles: Tiles = Tiles()
    library: RelativePath | None = None
    token: pydantic.SecretStr | None = None
    check = check


@dataclasses.dataclass
class Plain:
    bc_version, migrations, deprecated = MEMBERS.values()
    level: int = 1
    unroll: bool = True
    tiles: Tiles = dataclasses.field(default_factory=Tiles)
    library: RelativePath | None = None
    token: pydantic.SecretStr | None = None
    check = check


class Model(pydantic.BaseModel):
    bc_version: ClassVar = 2
    migrations: ClassVar = MEMBERS["migrations"]
    deprecated: ClassVar = MEMBERS["deprecated"]
    level: int = 1
    unroll: bool = True
    tiles: Tiles = Tiles()
    library: RelativePath | None = None
    token: pydantic.SecretStr | None = None
    check = check


@pytest.fixture(params=[Own, Plain, Model], autouse=True)
def backend(request):
    class Typed:
        requires, arrays, precisions = ("torch",), "torch", ("float32",)
        devices = ("hip", "metal", "local-task", "cpu")
        options, targets = request.param, []

        def version(self):
            return "1"

        def find_devices(self):
            return ["hip:0", "metal", "local-task", "cpu"]

        def check(self, spec, model):
            if model and compilespec.select("aten::gelu", model) and spec.lazy:
                yield compilespec.warning(
                    "typed-gelu", "its gelu is slow to compile", "lazy", hint="do not wait"
                )

        def compile(self, group, target):
            self.targets.append(target)
            if target.options.level == 0:
                raise ValueError(f"the server refused {target.options.token.get_secret_value()}")
            module = group.program().module()
            read = {
                "level": target.options.level,
                "token": target.options.token,
                "library": target.options.library,
            }
            return compilespec.Compiled(
                run=lambda inputs: module(*inputs), options=read, device=target.device
            )

    compilespec.register_backend("typed", Typed)
    return Typed


def places(found):
    return [(each.code, each.path, Path(each.file).name, each.line) for each in found]


def test_each_layer_is_migrated_by_itself_and_a_path_is_relative_to_its_file(write, tmp_path):
    write("backend: typed\nbackend_options:\n  opt: 2\n  library: lib.so\n", "base/old.yaml")
    file = write("extends: base/old.yaml\nbackend_options:\n  bc_version: 2\n  tiles: {size: 4}\n")
    spec = compilespec.load(file, overrides=["backend_options.tiles.size=2"])
    library = str(tmp_path / "base/lib.so")
    assert spec.backend_options == {
        "bc_version": 2,
        "level": 2,
        "unroll": False,
        "library": library,
        "tiles": {"size": 2},
    }
    assert str(spec.origin_of("backend_options.level")).endswith("old.yaml:3")
    assert str(spec.origin_of("backend_options.tiles.size")) == "--set backend_options.tiles.size=2"
    compilespec.save(spec, saved := tmp_path / "saved.yaml")
    assert "library: base/lib.so" in saved.read_text()
    assert compilespec.load(saved) == spec == pickle.loads(pickle.dumps(spec))
    assert CompileSpec.from_dynamic(spec.to_dynamic()) == spec
    reset = compilespec.load(file, overrides=["backend_options=null", "backend_options.level=3"])
    assert reset.backend_options == {"bc_version": 2, "level": 3}


def test_faults_are_on_their_lines(write):
    file = write("""
        backend: typed
        backend_options:
          opt: 4
        profiles:
          - backend_options:
              bc_version: 2
              optimise: 1
              tiles:
                sise: 2
    """)
    found = validate(file)
    assert sorted(each for each in places(found) if each[0] != "no-effect") == [
        ("deprecated-key", "profiles[0].backend_options.optimise", "spec.yaml", 7),
        ("too-high", "backend_options.level", "spec.yaml", 3),
        ("unknown-key", "profiles[0].backend_options.tiles.sise", "spec.yaml", 9),
    ]
    assert {"write 3", "did you mean 'size'?"} <= {each.hint for each in found}
    newer = validate(write("backend: typed\nbackend_options:\n  bc_version: 3\n"))
    assert places(newer) == [("unsupported-version", "backend_options.bc_version", "spec.yaml", 3)]


def test_a_spec_inside_a_launchers_settings_has_them_too(write):
    @dataclasses.dataclass
    class Server:
        compile: CompileSpec

    write("backend: typed\nbackend_options: {opt: 9}\n", "inner.yaml")
    found = validate(write("compile: {extends: inner.yaml}"), cls=Server)
    assert places(found) == [("too-high", "compile.backend_options.level", "inner.yaml", 2)]


@pytest.mark.parametrize(
    "options",
    [
        "{token: hunter2, opt: x}",
        "{tokn: hunter2}",
        "{token: hunter2, token: hunter2}",
        "{token: hunter2, [}",
    ],
)
def test_no_diagnostic_quotes_a_secret(write, options):
    found = validate(write(f"backend: typed\nbackend_options: {options}"))
    assert found and "hunter2" not in "".join(map(str, found))


def test_a_secret_is_never_shown_or_stored(write, cli, tmp_path):
    file = write("backend: typed\nbackend_options: {token: hunter2}")
    assert "hunter2" not in cli("show", file).output
    assert "swordfish" not in cli("show", file, "--set", "backend_options.token=swordfish").output
    for spec in (compilespec.load(file), CompileSpec(backend="typed", backend_options={"token": "hunter2"})):
        assert "hunter2" not in f"{spec} {spec.to_dynamic()} {compilespec.show(spec)}"
        with pytest.warns(SpecWarning, match="secret-not-saved"):
            compilespec.save(spec, tmp_path / "saved.yaml")
        assert "hunter2" not in (tmp_path / "saved.yaml").read_text()


def test_the_backend_gets_an_object_of_its_class_and_a_build_holds_no_secret(backend, write, tmp_path):
    pytest.importorskip("torch")
    file, model = (
        write("backend: typed\nbackend_options: {token: hunter2, opt: 2, library: a.so}"),
        ROOT / "examples/model.pt2",
    )
    report = compilespec.build(file, model, tmp_path / "built", strict=True)
    options = backend.targets[0].options
    assert (type(options), options.level, options.unroll) == (backend.options, 2, False)
    assert options.token.get_secret_value() == "hunter2"
    assert {report[f"backend_options.{key}"].status for key in ("level", "token", "library")} == {"confirmed"}
    assert not any(b"hunter2" in each.read_bytes() for each in tmp_path.glob("[bc]*/**/*") if each.is_file())
    compilespec.launch(compilespec.load(tmp_path / "built", overrides={"backend_options.token": "new"}))
    assert backend.targets[-1].options.token.get_secret_value() == "new"
    with pytest.raises(SpecError, match=r"the server refused \*+"):
        compilespec.launch(compilespec.load(file, overrides=["backend_options.level=0"]), model)


def test_a_backends_own_rule_sees_the_model(write):
    file = write("backend: typed\nlazy: true")
    assert validate(file) == []
    assert places(validate(file, ROOT / "examples/model.pt2")) == [("typed-gelu", "lazy", "spec.yaml", 2)]


@pytest.mark.parametrize(
    ("written", "given"),
    [("hip:0", "hip:0"), ("Metal", "metal"), ("local-task", "local-task"), ("local-task:0", "local-task")],
)
def test_a_backend_names_its_own_devices(backend, written, given):
    pytest.importorskip("torch")
    runner = compilespec.launch(
        CompileSpec(backend="typed", devices=[written]), ROOT / "examples/model.pt2", strict=True
    )
    assert backend.targets[0].device == given and runner.report["devices"].status == "confirmed"
    assert [each.code for each in validate(CompileSpec(backend="eager", devices=[written]))] == ["bad-device"]


@pytest.mark.parametrize("token", ["@hunter2", "*hunter2", "hunter2 #too", "12345", "1.10"])
def test_a_flag_or_a_variable_is_read_as_its_setting_takes_it(write, token):
    file, variables = (
        write("backend: typed"),
        {"A_BACKEND_OPTIONS__TOKEN": token, "A_BACKEND_OPTIONS__UNROLL": "0"},
    )
    for given in (
        {"overrides": [f"backend_options.token={token}", "backend_options.unroll=no"]},
        {"env_prefix": "A", "env": variables},
    ):
        options = compilespec.load(file, **given).typed_options()
        assert (options.token.get_secret_value(), options.unroll) == (token, False)


def test_a_secret_stays_one_under_a_misspelt_section_or_another_backend(write, cli):
    file = write("backend: typed\nbackend_options: {token: hunter2}")
    assert "swordfish" not in cli("validate", file, "--set", "backend_option.token=swordfish").output
    for command in ("show", "validate"):
        assert "hunter2" not in cli(command, file, "--set", "backend=onnxruntime").output


def test_interpolation_may_give_nothing(write):
    pytest.importorskip("omegaconf")
    file = write("backend: typed\nlazy: false\nbackend_options: {unroll: '${lazy}', token: '${oc.env:E}'}")
    options = compilespec.load(file, interpolate=True, env={"E": ""}).typed_options()
    assert (options.unroll, options.token.get_secret_value()) == (False, "")


def test_null_is_a_value_where_the_class_takes_it(backend, write, tmp_path):
    class Limited(Settings):
        limit: int | None = 5

    backend.options = Limited
    file = write("backend: typed\nbackend_options: {limit: null}\nprofiles: [{replicas: 2}]")
    for spec in (
        compilespec.load(file),
        compilespec.load(write("backend: typed", "bare.yaml"), overrides=["backend_options.limit=null"]),
    ):
        compilespec.save(spec, tmp_path / "saved.yaml")
        for each in (spec, dataclasses.replace(spec, lazy=True), compilespec.load(tmp_path / "saved.yaml")):
            assert each.typed_options().limit is None
    assert CompileSpec(backend="typed").typed_options().limit == 5


@pytest.mark.filterwarnings("error::compilespec.SpecWarning")
def test_upgrade_brings_the_options_to_their_current_version(tmp_path):
    base, top = tmp_path / "base.yaml", tmp_path / "top.yaml"
    base.write_text("backend: typed\nbackend_options:\n  opt: 2  # fast\n  token: hush\n")
    top.write_text(
        "extends: base.yaml\nbackend_options: {opt: 3}\nprofiles:\n- backend_options: {opt: 0}\n"
        "- {axes: {}, input_sets: [[{dtype: int64, shape: [1]}]], backend_options: {}}\n"
    )
    before = [compilespec.load(each) for each in (base, top)]
    assert compilespec.upgrade([base, top]) == [base, top]
    assert base.read_text() == (
        "backend: typed\nbackend_options:\n  bc_version: 2\n"
        "  level: 2  # fast\n  token: hush\n  unroll: false\n"
    )
    assert "backend_options: {bc_version: 2, level: 3}\n" in top.read_text()
    assert "backend_options: {bc_version: 2, level: 0, unroll: false}\n" in top.read_text()
    assert [compilespec.load(each) for each in (base, top)] == before
    assert compilespec.upgrade([base, top]) == []


def test_upgrade_leaves_options_in_a_fragment_that_names_no_backend(tmp_path):
    base, top = tmp_path / "base.yaml", tmp_path / "top.yaml"
    base.write_text("backend_options: {unroll: true}\n")
    top.write_text("extends: base.yaml\nbackend: typed\nbackend_options: {opt: 3}\n")
    assert compilespec.upgrade([base, top]) == [top]
    options = compilespec.load(top).typed_options()
    assert (options.level, options.unroll) == (3, True)


def test_a_varied_secret_goes_by_its_position():
    vary = {"backend_options.token": ["one", "two"], "backend_options.level": [3]}
    changes = combinations(vary)[1]
    changed = varied(compilespec.CompileSpec(backend="typed"), changes)
    assert label(changes, changed, vary) == "backend_options.token=(secret 2) backend_options.level=3"


def test_a_plug_ins_code_is_ignored_without_remark_but_a_typo_of_ours_is_not(cli, write):
    result = cli("validate", write("backend: typed"), "--ignore", "typed-gelu", "--ignore", "no-efect")
    assert result.stderr == "--ignore: there is no code 'no-efect'; the nearest is no-effect\n"
