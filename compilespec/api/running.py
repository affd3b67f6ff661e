"""The calls that run a model."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from compilespec.api.sources import with_model
from compilespec.core.declare.classes import untracked
from compilespec.core.files import StrPath
from compilespec.core.settings import located
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import is_build

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from compilespec.accuracy.evaluation import Evaluation
    from compilespec.accuracy.own_metric import MetricFunction
    from compilespec.core.report import Report
    from compilespec.runtime.dispatcher import Build
    from compilespec.runtime.runner import Runner
    from compilespec.tuning.bench import Measurement
    from compilespec.tuning.bisect import Bisection
    from compilespec.tuning.result import Tuning
    from compilespec.tuning.search import Search

T = TypeVar("T")


def launch_spec(spec: CompileSpec | StrPath, model: Any, strict: bool, cache: bool) -> "Runner":
    """Does `launch` for all but a build's folder alone."""
    from compilespec.runtime.builds.serving import serve
    from compilespec.runtime.runner import Runner
    from compilespec.runtime.verifier import Verifier

    real, model = with_model(spec, model)
    with located(real):
        if is_build(model):
            runner = serve(model, real, strict, cache)
        else:
            runner = Runner(Verifier(real, open_build(real, model, strict, cache), strict))
    _report_into(spec, lambda: runner.report)
    return runner


def open_build(spec: CompileSpec, model: Any, strict: bool, cache: bool) -> "Build[Any]":
    """Opens a build's folder, or else starts to compile the model into the cache."""
    if is_build(model):
        from compilespec.runtime.builds.folder import Folder
        from compilespec.runtime.builds.stored import StoredBuild

        return StoredBuild(spec, Folder(model), strict, cache)
    from compilespec.compiler.cached import CachedBuild

    return CachedBuild(spec, model, strict, cache)


def build(
    spec: CompileSpec | StrPath,
    model: Any = None,
    output: StrPath | None = None,
    *,
    batches: Iterable[Any] | StrPath | None = None,
    strict: bool = False,
    cache: bool = True,
) -> "Report":
    """Write a folder that `launch` serves with no model, and with no torch where the backend needs none.

    `batches` are as for `evaluate`. They are stored with the reference's results, and each launch is checked
    against those. An input set that gets none has the model's samples, or seeded ones.
    """
    from compilespec.compiler.build import writing

    return _reported(
        spec, writing.build(*with_model(spec, model), _needed("output", output), batches, strict, cache)
    )


def dump(
    spec: CompileSpec | StrPath,
    model: Any = None,
    output: StrPath | None = None,
    *,
    batches: Iterable[Any] | StrPath | None = None,
    profile: str | int | None = None,
    input_set: int = 0,
    prefer_traced_names: bool = False,
    output_names: Sequence[str] | None = None,
    randomize_weights: bool = False,
    strict: bool = False,
) -> "Report":
    """Write `model` to a .onnx or .pt2 file, as a static, device-neutral graph with the spec inside it.

    With the backend `executorch` it may be a .pte file, which holds no spec.

    `profile` is a name or a position, and the first by default. Under `strict`, a warning is an error, such
    as one about a setting that a file cannot carry, and nothing is written. With `batches`, as for
    `evaluate`, the file is run and checked against the tolerance.
    """
    from compilespec.compiler.dump import writing
    from compilespec.compiler.dump.request import Request

    real, model = with_model(spec, model)
    request = Request(
        spec=real,
        output=_needed("output", output),
        batches=batches,
        profile=profile,
        input_set=input_set,
        prefer_traced_names=prefer_traced_names,
        output_names=output_names,
        randomize_weights=randomize_weights,
    )
    return _reported(spec, writing.dump(request, model, strict))


def evaluate(
    spec: CompileSpec | StrPath,
    model: Any = None,
    batches: Iterable[Any] | StrPath | None = None,
    *,
    metric: "MetricFunction | None" = None,
    tolerance: float | None = None,
    cache: bool = True,
) -> "Evaluation":
    """Compare a spec, or a build, with its source `model` on these batches, which are read one at a time.

    A batch is a mapping by input name, a sequence by position, or an .npz file; a folder stands for its
    files. `metric(got, expected, inputs)` takes three dicts of NumPy arrays, and returns a distance. The
    tolerance defaults to the spec's. Missing it raises nothing: see `Evaluation.met`.
    """
    from compilespec.tuning.evaluate import evaluate

    return evaluate(*_handed("evaluate", spec, model), batches, metric, tolerance, cache)


def tune(
    spec: CompileSpec | StrPath,
    model: Any = None,
    batches: Iterable[Any] | StrPath | None = None,
    *,
    tolerance: float | None = None,
    metric: "MetricFunction | None" = None,
) -> "Tuning":
    """Extend `keep_fp32`, or `keep_float`, until the model is within `tolerance` on these batches.

    Batches and `metric` are as for `evaluate`. The tolerance defaults to the spec's, or else 0.01. Missing it
    raises nothing: see `Tuning.met`.
    """
    from compilespec.tuning import tune as steps

    return steps.tune(*_handed("tune", spec, model), batches, tolerance, metric)


def bisect(
    spec: CompileSpec | StrPath, model: Any = None, batches: Iterable[Any] | StrPath | None = None
) -> "Bisection":
    """Find the operators that the backend gets wrong, and add them to `fusion.blocklist`.

    Batches are as for `evaluate`, and default to the model's sample inputs. Raises SpecError if the result is
    wrong even with no operator on the backend, as when the precision is at fault.
    """
    from compilespec.tuning.bisect import bisect

    return bisect(*_handed("bisect", spec, model), batches)


def bench(
    specs: CompileSpec | StrPath | Iterable[CompileSpec | StrPath],
    model: Any = None,
    batches: Iterable[Any] | StrPath | None = None,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    rounds: int = 9,
    timeout: float = 600,
) -> "list[Measurement]":
    """Build each spec, with each combination of the values in `vary`, and measure them side by side.

    Batches are as for `evaluate`, and default to the model's samples. A candidate that fails, or gives no
    answer in `timeout` seconds, raises nothing: see `Measurement.failure`.
    """
    from compilespec.tuning import bench as comparing

    listed = [specs] if isinstance(specs, CompileSpec | str | os.PathLike) else list(specs)
    named = [
        (
            f"specs[{index}]" if isinstance(each, CompileSpec) else os.fspath(each),
            *_handed("bench", each, model),
        )
        for index, each in enumerate(listed)
    ]
    return comparing.bench(named, batches, vary or {}, rounds, timeout)


def search(
    spec: CompileSpec | StrPath,
    model: Any = None,
    batches: Iterable[Any] | StrPath | None = None,
    *,
    tolerance: float | None = None,
    metric: "MetricFunction | None" = None,
    budget: float = 300,
    vary: Mapping[str, Sequence[Any]] | None = None,
    executor: "Executor | None" = None,
) -> "Search":
    """Find the fastest spec within `tolerance`, in `budget` seconds. An interrupt gives the best so far.

    Batches, `metric` and the tolerance are as for `tune`. Trials go to `executor`, whose workers need the
    same files.
    """
    from compilespec.tuning import search as searching

    return searching.search(
        *_handed("search", spec, model), batches, tolerance, metric, budget, vary or {}, executor
    )


def _needed(name: str, value: T | None) -> T:
    if value is None:
        raise TypeError(f"{name} is required")
    return value


def _reported(given: Any, report: "Report") -> "Report":
    _report_into(given, lambda: report)
    return report


def _report_into(given: Any, report: Callable[[], "Report"]) -> None:
    if untracked(given) is not given:
        from compilespec.core.tracking.reads import outcomes_of, report_into

        report_into(given, lambda: outcomes_of(report()))


def _handed(function: str, given: CompileSpec | StrPath, model: Any) -> tuple[CompileSpec, Any]:
    """Gives the spec and the model, and tells any tracker that `function` answers for the settings."""
    from compilespec.core.tracking.reads import hand_over

    hand_over(given, function)
    return with_model(given, model)
