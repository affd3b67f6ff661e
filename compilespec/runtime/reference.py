"""The reference: where the right results come from."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from compilespec.accuracy.arrays import read_arrays
from compilespec.accuracy.evaluation import Diagnosis, Evaluation
from compilespec.accuracy.evaluator import Evaluator
from compilespec.accuracy.samples import Results, Sample
from compilespec.model.graph import Model
from compilespec.runtime import calls
from compilespec.runtime.backends.compiling import CompiledJob, on_each
from compilespec.runtime.jobs import Job
from compilespec.runtime.libraries import failing_as


class Reference(ABC):
    """Gives the samples of one job and, if it has the model, the results of any call."""

    has_model = True

    def __init__(self, model: Model, state: Mapping[str, Any]) -> None:
        """`state` has the first values of the weights that calls change."""
        self._model, self._ports, self.state = model, model.inputs, state

    @abstractmethod
    def run(self, values: Sequence[Any], state: Mapping[str, Any]) -> Results:
        """Runs the model as its user gave it. It changes nothing."""

    @abstractmethod
    def samples(self) -> Iterator[Sample]:
        """Gives those that each compile is checked on, or raises NoSamplesError."""

    @abstractmethod
    def example(self) -> tuple[list[Any], str]:
        """Gives the values of a call that fits, and their origin."""

    def require_comparable(self) -> None:  # noqa: B027
        """Raises NoSamplesError if the model's results cannot be reproduced here."""

    def diagnose(self, sample: Sample, bound: float) -> Diagnosis:
        """Finds what is to blame for a result that is beyond `bound`."""
        return Diagnosis()

    def check(self, copies: Sequence[CompiledJob], samples: Iterable[Sample], is_binding: bool) -> Evaluation:
        """Compares a copy on each device with these samples."""
        evaluator = evaluator_of(copies[0].job, copies[0])
        return evaluator.evaluate(samples, on_each(copies), self.diagnose, is_binding=is_binding)

    def ordered(self, by_name: Mapping[str, Any]) -> list[Any]:
        """Gives a value for each input. Another trace of the model may have had them in another order."""
        return [by_name.get(str(port.name), port.value) for port in self._ports]

    def sample(
        self, name: str, origin: str, values: Sequence[Any], state: Mapping[str, Any] | None = None
    ) -> Sample:
        state = self.state if state is None else dict(state)
        values = calls.as_traced(self._ports, values)
        inputs = {str(port.name): value for port, value in zip(self._ports, values, strict=True)}
        with failing_as("call-failed", "the model fails on these inputs, even in float32"):
            return Sample(name, origin, inputs, self.run(values, state), state)

    def read_sample(self, path: Path, name: str, origin: str) -> Sample:
        """Reads what `write_sample` wrote."""
        arrays = read_arrays(str(path))
        given = {str(one.name): arrays[f"input:{n}"] for n, one in enumerate(self._ports) if one.type}
        inputs = {str(port.name): port.value for port in self._ports} | calls.by_input(given, self._ports)
        outputs = [arrays.get(f"output:{index}") for index in range(len(self._model.output_names))]
        written = {key.removeprefix("written:"): arrays[key] for key in arrays if key.startswith("written:")}
        return Sample(name, origin, inputs, Results(outputs, written), self.state)


def evaluator_of(job: Job, copy: CompiledJob | None = None) -> Evaluator:
    """Makes the evaluator of a launch, in which `metric` only applies to a tolerance."""
    metric, dtypes = None if job.spec.tolerance else "relative_l2", copy.manifest.dtypes if copy else ()
    return Evaluator(job.spec, job.input_set.model, metric=metric, dtypes=dtypes)
