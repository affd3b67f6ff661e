"""A job that is yet to be built."""

from dataclasses import dataclass

from compilespec.graphs import Program
from compilespec.model.plan import Plan
from compilespec.runtime.jobs import Job
from compilespec.runtime.steps import Share


@dataclass(eq=False, kw_only=True)
class PlannedJob(Job):
    program: Program  # A module may have been traced again, for this input set alone.
    plan: Plan  # It is made again if the backend turns out to refuse an operator.


def share_of(plan: Plan) -> Share:
    return Share(total := len(plan.graph.operators), total - len(plan.left_out), len(plan.groups))
