"""What candidates are run on: a model's file, and samples."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compilespec.accuracy.arrays import to_numpy
from compilespec.accuracy.batches import Batch
from compilespec.accuracy.samples import GIVEN, Results, Sample
from compilespec.compiler.reference import inputs_by_name, references_of, samples_of
from compilespec.model.effects import draws_random_numbers
from compilespec.model.graph import Model
from compilespec.runtime.builds.folder import Folder
from compilespec.runtime.builds.stored import StoredReference
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import is_build


class Workload(NamedTuple):
    path: str
    model: Model
    samples: list[Sample]  # of NumPy arrays, as another process has no torch
    has_reference: bool = True


def workload_of(spec: CompileSpec, model: Any, batches: Sequence[Batch], scratch: Path) -> Workload:
    """Makes samples of the batches, or of the model's own inputs. A live model is saved in `scratch`."""
    if is_build(model):
        return _of_build(Folder(model), batches)
    references = references_of(spec, model, batches)
    program = references[0].job.program
    references = [each for each in references if each.job.program is program]  # One file holds one trace.
    batches = batches or [
        Batch("its sample inputs", (), inputs_by_name(program.model, references[0].example()[0]))
    ]
    file = model if isinstance(model, str | os.PathLike) else program.as_file(scratch / "model.pt2")
    path = os.path.abspath(file)  # noqa: PTH100 (a link's name may say what it is)
    samples = list(map(_in_numpy, samples_of(batches, references, spec)))
    return Workload(path, program.model, samples, not draws_random_numbers(program.model))


def _of_build(folder: Folder, batches: Sequence[Batch]) -> Workload:
    """Makes a build's workload, which has a reference only for the inputs that the build stores."""
    signature, reference = folder.manifest.signatures[0], StoredReference(folder, 0)
    model = signature.model
    if not batches:
        reference.example()  # It says so if there are none.
        return Workload(str(folder.root), model, list(reference.samples()))
    inputs = (inputs_by_name(model, signature.interface.values_of(model.inputs, each)[0]) for each in batches)
    samples = [_in_numpy(Sample(GIVEN, GIVEN, each, Results([], {}), {})) for each in inputs]
    return Workload(str(folder.root), model, samples, has_reference=False)


def _in_numpy(sample: Sample) -> Sample:
    inputs, state = (
        {name: to_numpy(each) for name, each in part.items()} for part in (sample.inputs, sample.state)
    )
    return Sample(sample.name, sample.origin, inputs, sample.expected.in_numpy(), state)
