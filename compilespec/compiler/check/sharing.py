"""What the checks of many specs against one model have in common."""

import functools
from collections import defaultdict
from typing import Any

from compilespec.core.diagnostics import SpecError
from compilespec.graphs import Program, open_program
from compilespec.model.graph import Graph, Node
from compilespec.model.plan import Plan, Reason, Refusal, make_plan
from compilespec.spec.sections import Fusion


class SharedModel:
    """A model that many specs are checked against.

    It is read once, and a backend is asked once per operator.
    """

    def __init__(self, model: Any) -> None:
        self.given = model
        self._refused: dict[str, dict[int, Reason | None]] = defaultdict(dict)
        self._plans: dict[tuple[str, Fusion], Plan] = {}

    @property
    def program(self) -> Program:
        if isinstance(self._opened, SpecError):
            raise SpecError(self._opened.diagnostics)
        return self._opened

    @functools.cached_property
    def _opened(self) -> Program | SpecError:
        try:
            return open_program(self.given)
        except SpecError as refusal:
            return refusal

    def plan(self, backend: str, fusion: Fusion, refusal: Refusal) -> Plan:
        answers = self._refused[backend]

        def remembered(graph: Graph, node: Node) -> Reason | None:
            if id(node) not in answers:
                answers[id(node)] = refusal(graph, node)
            return answers[id(node)]

        if (backend, fusion) not in self._plans:
            self._plans[backend, fusion] = make_plan(self.program.model, fusion, remembered)
        return self._plans[backend, fusion]
