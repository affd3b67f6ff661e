"""The unrewritten graph that a build holds for `verify.every`, in a form that its server can run."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

from compilespec.accuracy.evaluator import rounding_error
from compilespec.accuracy.samples import Sample
from compilespec.compiler.cached import CachedBuild
from compilespec.compiler.check.traces import PlannedJob
from compilespec.compiler.cut import Cut, JobFiles
from compilespec.core.diagnostics import SpecError
from compilespec.graphs.known_issues import issues_of
from compilespec.model.graph import Graph, Node
from compilespec.model.plan import Reason, make_plan, unsupported
from compilespec.model.shapes.guards import fixed_ranks
from compilespec.runtime.backends import find_backend, lacking_packages
from compilespec.runtime.backends.compiling import on_each
from compilespec.runtime.reference import evaluator_of
from compilespec.runtime.steps import JobSteps
from compilespec.spec.sections import Fusion


class _Unrewritten(Cut):
    """No step of it is the backend's. Those that were exported run as an ONNX model's reference does."""

    @functools.cached_property
    def manifest(self) -> JobSteps:
        steps = super().manifest
        return dataclasses.replace(
            steps,
            format="onnx" if self.plan.groups else steps.format,
            groups=[dataclasses.replace(each, compiled=False) for each in steps.groups],
            outcomes=[],
        )


def unrewritten_cut(source: CachedBuild, job: PlannedJob, samples: Sequence[Sample], has_torch: bool) -> Cut:
    """Makes the reference's cut: for a server with no torch, a float32 export that matches the model."""
    job, model = job.unrewritten(), job.input_set.model
    files = JobFiles(job, source.backend, source.cache, source.interface_of(job), sorted(source.state()))
    if model.format == "torch" and not has_torch and _can_export(job):
        exported = _Unrewritten(files, make_plan(model, Fusion(), _known_issue))
        with contextlib.suppress(SpecError):
            if not exported.plan.left_out:
                found = evaluator_of(job).evaluate(samples, on_each([exported.compile("cpu")]))
                if found.batches and found.worst <= rounding_error("float32"):
                    return exported
    return _Unrewritten(
        files, make_plan(model, Fusion(), lambda graph, node: unsupported("it is the reference's"))
    )


def _can_export(job: PlannedJob) -> bool:
    """Says whether an export will do: calls must already be limited to the shapes that it is right for."""
    is_guarded = all(each in job.input_set.assumed for each in fixed_ranks(job.input_set.model))
    return is_guarded and not lacking_packages("onnxruntime", find_backend("onnxruntime"), "torch")


def _known_issue(graph: Graph, operator: Node) -> Reason | None:
    issues = issues_of("onnxruntime", graph, operator)
    return next((unsupported(each.fault) for each in issues if each.remedy == "torch"), None)
