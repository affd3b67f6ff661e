"""A plug-in backend, which the fixture `recorder` installs."""

from compilespec import Compiled

groups, calls = [], []


class Recorder:
    """Runs each group with torch, and notes what it is given."""

    requires = ("torch",)
    arrays = "numpy"
    devices = ("npu", "cpu")
    precisions = ("float32", "float16")
    options_schema = {  # noqa: RUF012
        "properties": {"level": {"type": "integer"}, "lands_on": {"type": "string"}},
        "additionalProperties": False,
    }

    def version(self):
        return "1"

    def find_devices(self):
        return ["cpu", "npu:0", "npu:1"]

    def compile(self, group, target):
        import torch

        program, number = group.program(), len(groups)
        module = program.module()
        group.cached_file("graph.txt", lambda path: path.write_text(str(program.graph)))
        groups.append((program, target))

        def run(inputs):
            calls.append(number)
            with torch.no_grad():
                return [output.numpy() for output in module(*map(torch.tensor, inputs))]

        return Compiled(run=run, device=target.options.get("lands_on"))
