"""A plug-in backend that is wrong on request, which the fixture `faulty` installs."""

from compilespec import Compiled


def spoil(outputs, inputs, device):
    """A test replaces this. It changes the outputs in place; a write comes before them."""


class Faulty:
    requires = ("torch",)
    arrays = "numpy"
    devices = ("npu", "cpu")
    precisions = ("float32", "float16")
    options_schema = {"additionalProperties": False}  # noqa: RUF012

    def version(self):
        return "1"

    def find_devices(self):
        return ["cpu", "npu:0", "npu:1"]

    def compile(self, group, target):
        import torch

        module = group.program().module()

        def run(inputs):
            with torch.no_grad():
                outputs = [output.numpy().copy() for output in module(*map(torch.tensor, inputs))]
            spoil(outputs, inputs, target.device)
            return outputs

        return Compiled(run=run, device=target.device, precision=target.precision)
