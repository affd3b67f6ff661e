"""Archives from tests/data, and graphs built in code."""

import json
import zipfile
from pathlib import Path

import numpy as np

from compilespec.model.graph import Argument, Graph, Model, Node, Ref, TensorType, Weight
from compilespec.model.readers.opening import read_model

DATA = Path(__file__).parents[1] / "data"
EXAMPLE = Path(__file__).parents[2] / "examples" / "model.pt2"
CUDA = DATA / "pt2-cuda" / "torch2.11_cuda_masked.pt2"
ARCHIVES = sorted((DATA / "pt2").glob("*.pt2"))


def archive(name, version="2.13"):
    return DATA / "pt2" / f"torch{version}_{name}.pt2"


def model(name, version="2.13"):
    return read_model(archive(name, version))


def repack(source, target, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    """Copy an archive, passing each member through `change`. None leaves it out."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in old.namelist():
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)
    return target


def edit_program(source, target, edit):
    """Copy an archive, with its graph's JSON changed in place by `edit`."""

    def change(name, data):
        if not name.endswith(("models/model.json", "exported_program.json")):
            return data
        program = json.loads(data)
        edit(program)
        return json.dumps(program)

    return repack(source, target, change)


class Builder:
    """`Builder("x").call("aten::relu", "x")`. A string argument is a value's name."""

    def __init__(self, *inputs, shape=(4,)):
        self.inputs, self.nodes, self.weights = list(inputs), [], []
        self.type = TensorType("float32", shape)

    def call(self, target, *positional, module="", **named):
        given = [*zip(("self", "other", "value"), positional, strict=False), *named.items()]
        arguments = tuple(
            Argument(key, Ref(value) if isinstance(value, str) else value) for key, value in given
        )
        name = f"{target.rpartition(':')[2].partition('.')[0]}_{len(self.nodes)}"
        modules = (("", "app.Net"), (module, "app.Part")) if module else (("", "app.Net"),)
        self.nodes.append(Node(name, target, arguments, modules))
        return name

    def chain(self, target, start, length):
        value = start
        for _ in range(length):
            value = self.call(target, value, start)
        return value

    def weight(self, name, values):
        array = np.asarray(values, np.float32)
        carrier = "p_" + name.replace(".", "_")
        self.inputs.append(carrier)
        self.weights.append(Weight(name, carrier, TensorType("float32", array.shape), lambda: array))
        return carrier

    def graph(self, *outputs):
        types = dict.fromkeys([*self.inputs, *(node.name for node in self.nodes)], self.type)
        return Graph(tuple(self.nodes), tuple(self.inputs), tuple(map(Ref, outputs)), types)

    def model(self, *outputs):
        return Model(self.graph(*outputs), weights=tuple(self.weights))
