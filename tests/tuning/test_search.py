"""`search`, with a plug-in whose speeds are known, and on the real backends."""

import functools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Executor, Future

import pytest

import compilespec
from compilespec import Selector
from compilespec.runtime.backends import onnxruntime
from compilespec.tuning.candidates.scheduler import in_order_of_promise
from compilespec.tuning.candidates.trial import Candidate
from support.encoders import batch, saved_encoder
from support.faults import brief, refusal
from support.launching import spec
from support.outliers import with_outlier
from support.paced import hanging, paced  # noqa: F401

pytestmark = pytest.mark.usefixtures("paced", "forked_candidates")
PACED = {"backend": ["paced"]}
IN_FLOAT = PACED | {"quantization.weights": [None]}


@pytest.fixture
def given(tmp_path, write):
    """The arguments of the command."""
    model, files = with_outlier(tmp_path)
    path = write(f"# Mine\nbackend: paced  # so far\nmodel: {model.name}\n")
    return [path, *(each for file in files for each in ("--inputs", file)), "-o", tmp_path / "best.yaml"]


def vary_flags(options):
    """For the plug-in in float32, with each of these options."""
    lists = ("backend=paced", "quantization.weights=null", f"backend_options={{}},{options}")
    return [f"--vary={each}" for each in lists]


def when_written(path, is_running=lambda: True):
    deadline = time.monotonic() + 120
    while not (path.exists() and path.read_text()):
        assert is_running() and time.monotonic() < deadline
        time.sleep(0.05)
    return path.read_text()


def test_a_fast_candidate_is_tuned_and_written_with_its_reasons(given, cli):
    result = cli("search", *given, "--tolerance", 0.08, "--vary", "backend=paced")
    assert result.exit_code == 0 and "paced, int8 dynamic, tuned" in result.stdout, result.output
    best, text = compilespec.load(given[-1]), given[-1].read_text()
    assert (best.tolerance, best.quantization.keep_float) == (0.08, (Selector(module="fragile"),))
    for comment in ("# Mine", "# so far", "times as fast", "# weights was not set", "# rounding: in int8"):
        assert comment in text
    assert cli("run", given[-1], "--inputs", given[2], "--strict").exit_code == 0


@pytest.mark.slow
def test_a_substitution_cannot_win_and_on_a_tie_the_simpler_spec_does(tmp_path):
    model, files = with_outlier(tmp_path)
    options = [{}, {"pause": 0.0595}, {"pause": 0.001, "computes_in": "bfloat16"}]
    found = compilespec.search(spec("paced"), model, files, vary=IN_FLOAT | {"backend_options": options})
    assert found.met and found.is_complete and found.error_held_out < 1e-5
    assert found.spec == spec("paced", tolerance=0.01)
    assert [each.speedup > 2 for each in found.trials if each.substitutions] == [True]


def test_the_real_backends_are_tried_with_the_threads_that_were_given(tmp_path):
    model, files = with_outlier(tmp_path)
    given = spec("onnxruntime", backend_options={"intra_op_num_threads": 1})
    vary = {"backend": ["openvino"], "precision.compute": ["float32"], "quantization.activations": ["static"]}
    found = compilespec.search(given, model, files, tolerance=0.08, vary=vary)
    assert "openvino, int8 static, threads=1" in [each.name for each in found.trials]
    assert (found.spec.backend, found.spec.backend_options) == ("openvino", {"INFERENCE_NUM_THREADS": 1})
    found.save(tmp_path / "best.yaml")
    compilespec.launch(tmp_path / "best.yaml", model, strict=True)


def test_the_end_of_the_budget_gives_the_best_so_far(tmp_path, hanging):  # noqa: F811
    model, files = with_outlier(tmp_path)
    found = compilespec.search(
        spec("paced"), model, files, vary=IN_FLOAT | {"backend_options": [{}, hanging]}
    )
    assert (found.met, found.is_complete, found.trials[-1].failure) == (True, False, "the budget ended")


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_writes_the_best_so_far(given, tmp_path, sent):
    vary = vary_flags(f"{{mark: {tmp_path / 'mark'}}}")
    command = [sys.executable, "-m", "compilespec", "search", *given, *vary]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=environment, preexec_fn=heed
    ) as process:
        when_written(tmp_path / "mark", lambda: process.poll() is None)
        process.send_signal(sent)
        assert "cut short" in process.communicate()[0]
    assert process.returncode == 0 and compilespec.load(given[-1]).backend == "paced"


class Lost(Executor):
    """It runs one trial. Then it cancels one, as Dask does when its scheduler goes, and refuses the rest."""

    calls = 0

    def submit(self, function, *arguments):
        self.calls, future = self.calls + 1, Future()
        if self.calls == 1:
            future.set_result(function(*arguments))
        elif self.calls == 2:
            future.cancel(), future.set_running_or_notify_cancel()
        else:
            raise RuntimeError("it has been shut down")
        return future


def test_an_executor_that_is_lost_gives_the_best_so_far(tmp_path):
    model, files = with_outlier(tmp_path)
    vary = IN_FLOAT | {"backend_options": [{"pause": each} for each in (0, 1, 2)]}
    given = spec("paced", backend_options={"pause": 0})
    found = compilespec.search(given, model, files, vary=vary, executor=Lost())
    assert (found.met, found.is_complete) == (True, False) and found.error_held_out < 1e-5
    assert [bool(each.failure) for each in found.trials] == [False, True, True]


@pytest.mark.parametrize(("device", "first"), [("cpu", "int8"), ("cuda:0", "float16")])
def test_int8_is_tried_first_on_a_cpu_and_float16_on_a_gpu(monkeypatch, device, first):
    monkeypatch.setattr(onnxruntime.Adapter, "find_devices", lambda self: [device, "cpu"])
    int8 = {"quantization": {"weights": "int8", "activations": "dynamic"}}
    settings = {"int8": int8, "float16": {"precision": {"compute": "float16"}}}
    space = [Candidate(name, spec("onnxruntime", devices=["any"], **each)) for name, each in settings.items()]
    assert [each.name for each in in_order_of_promise(space)[0]] == [first]


def dask_cluster(**options):
    return pytest.importorskip("distributed").LocalCluster(
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        threads_per_worker=1,
        **options,
    )


@pytest.mark.slow
def test_trials_go_to_a_dask_cluster(given, cli):
    with dask_cluster(n_workers=1, processes=False) as cluster:
        result = cli("search", *given, *vary_flags("{pause: 0.01}"), "--dask", cluster.scheduler_address)
        assert result.exit_code == 0 and cluster.workers[0].state.executed_count >= 2, result.output
    assert compilespec.load(given[-1]).backend_options["pause"] == 0.01


@pytest.mark.sweep
def test_a_trial_is_run_again_when_its_dask_worker_dies(given, cli, tmp_path):
    with dask_cluster(n_workers=2) as cluster:
        workers, killed = {each.pid for each in cluster.workers.values()}, []

        def kill_a_worker():
            if (pid := int(when_written(tmp_path / "mark"))) in workers:
                os.kill(pid, signal.SIGKILL)
                killed.append(pid)

        (killer := threading.Thread(target=kill_a_worker)).start()
        vary = vary_flags(f"{{pause: 0.01, mark: {tmp_path / 'mark'}}}")
        result = cli("search", *given, *vary, "--dask", cluster.scheduler_address)
        killer.join()
    assert result.exit_code == 0 and killed, result.output
    assert compilespec.load(given[-1]).backend_options["pause"] == 0.01


@pytest.mark.parametrize(
    ("more", "code"),
    [
        ({"vary": {"backend": ["onxruntime"]}}, "unknown-backend"),
        ({"budget": 0}, "bad-value"),
        ({"budget": 1e-3}, "search-failed"),
    ],
)
def test_what_cannot_be_searched_is_refused(tmp_path, more, code):
    model, files = with_outlier(tmp_path)
    assert brief(refusal(compilespec.search, spec("paced"), model, files, **more))[0][0] == code


@pytest.mark.slow
def test_it_proposes_a_mask_and_with_one_it_skips_only_where_that_is_safe(tmp_path):
    batches, only = [batch("1111", "1100"), batch("11111", "11000", "10000")], IN_FLOAT
    with pytest.warns(compilespec.SpecWarning, match="mask looks like a mask"):
        compilespec.search(spec("paced"), saved_encoder(tmp_path, "first")[1], batches, vary=only)
    for head, is_safe in (("first", True), ("mean", False)):
        given = spec("paced", padding={"mask": "mask"})
        found = compilespec.search(given, saved_encoder(tmp_path, head)[1], batches, vary=only)
        assert found.met and [not each.failure for each in found.trials if each.spec.padding.skip] == [
            is_safe
        ]
