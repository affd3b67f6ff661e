import gc
import importlib.util
import os
import sys
import textwrap

# Both libraries report usage over the network from the moment they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["CI"] = "true"
# An idle thread that spins takes its core from the other worker.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from compilespec.cli.main import main
from compilespec.spec.plug_ins import registered

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
gc.set_threshold(100_000)  # At the default, passes over torch's heap take a tenth of the run.

if importlib.util.find_spec("torch") is None:
    collect_ignore = ["accuracy", "api", "compiler", "graphs", "runtime", "tuning"]


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "sweep: slow, so left out unless -m is given; scripts/sweep runs these"
    )
    config.addinivalue_line("markers", "slow: left out unless -m is given; .ci/run runs these too")
    config.option.markexpr = config.option.markexpr or "not sweep and not slow"


def pytest_collection_finish():
    if "torch" in sys.modules:
        from support.quick_torch import skip_repeated_work

        skip_repeated_work()
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()  # or pytest and Python each walk the whole heap on the way out


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("COMPILESPEC_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def no_registered_backends():
    yield
    registered.clear()


@pytest.fixture
def shared_cache(cache_folder, tmp_path_factory, monkeypatch):
    """For a test that holds for a warm launch as for a cold one. It reuses what other such tests exported."""
    monkeypatch.setenv("COMPILESPEC_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "shared-cache"))


@pytest.fixture
def forked_candidates(monkeypatch):
    from support.forking import fork_candidates

    fork_candidates(monkeypatch)


@pytest.fixture
def cli():
    def invoke(*arguments, input=None):
        return CliRunner().invoke(
            main, [str(each) for each in arguments], input=input, catch_exceptions=False
        )

    return invoke


@pytest.fixture
def write(tmp_path):
    """Writes text, less its indentation, or bytes to a file in a scratch folder."""

    def write_file(content, name="spec.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(
            content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode()
        )
        return path

    return write_file


@pytest.fixture
def write_onnx(tmp_path):
    """Writes a model, or a graph's text with these weights."""
    pytest.importorskip("onnx")
    from support.onnx_models import parsed, saved

    def write_model(model, name="model.onnx", *, external=False, **more):
        return saved(
            tmp_path / name, parsed(model, **more) if isinstance(model, str) else model, external=external
        )

    return write_model


@pytest.fixture
def register_backends(tmp_path, monkeypatch):
    """Registers entry points from outside the package, as pip would."""

    def register(**entry_points):
        metadata = tmp_path / "site" / "plug_in-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plug-in\nVersion: 1.0\n")
        lines = (f"{name} = {target}\n" for name, target in entry_points.items())
        (metadata / "entry_points.txt").write_text("[compilespec.backends]\n" + "".join(lines))
        monkeypatch.syspath_prepend(metadata.parent)

    return register


@pytest.fixture
def recorder(register_backends):
    """The backend `recorder`, installed from outside the package as pip would install it."""
    register_backends(
        recorder="support.recorder:Recorder", absent="no_such_module:Backend", incomplete="builtins:object"
    )
    yield importlib.import_module("support.recorder")
    del sys.modules["support.recorder"]


@pytest.fixture
def faulty(register_backends, monkeypatch):
    """Installs the backend `faulty`, and takes the function that spoils its outputs."""
    register_backends(faulty="support.faulty:Faulty")
    return lambda spoil: monkeypatch.setattr("support.faulty.spoil", spoil)
