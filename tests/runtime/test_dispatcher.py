import torch
from torch.export import Dim

from compilespec.accuracy.batches import Batch
from compilespec.compiler.cached import CachedBuild
from compilespec.runtime.dispatcher import Dispatcher
from support.launching import export, inputs, spec


def test_a_job_that_comes_later_takes_its_calls_and_shares_the_state():
    def step(self, x):
        self.total.add_(x.sum())
        return self.total + 0

    def call(size):
        job, values = dispatcher.bind(Batch("a call", (torch.ones(size),), {}))
        return job, dispatcher.call(job, values)[0].item()

    model = export(step, torch.ones(3), buffers={"total": torch.zeros(1)}, dynamic=({0: Dim("n")},))
    given = spec(profiles=[{"input_sets": [inputs(("n",)), inputs((2,))]}])
    build = CachedBuild(given, model, strict=True, use_cache=False)
    first, later = jobs = build.jobs
    build.jobs = [first]
    dispatcher = Dispatcher(given, build, strict=True)
    assert call(2) == (first, 2)
    build.jobs = jobs
    dispatcher.add([later])
    assert [call(2), call(3)] == [(later, 4), (first, 7)]
