"""Seeded ONNX graphs and specs, each judged against stock ONNX Runtime on inputs that it has not seen."""

import math
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import compilespec
from support.onnx_models import parsed

WIDTH, TOKENS = 16, 70
# What a wrong result exceeds, and these small, well-scaled graphs stay within by their precision alone.
BOUNDS = {"float32": 1e-3, "float16": 0.03, "int8": 0.25}


class Graph:
    """Every value in `pool` is float[batch, length, WIDTH], or float[batch, WIDTH] in a flat graph."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.length = self.random.choice([None, 5, "length"])
        self.axes = f"batch, {self.length}, " if self.length else "batch, "
        self.lines, self.weights, self.matrices, self.count = [], {}, [], 0
        self.inputs, self.pool = {"x": f"float[{self.axes}{WIDTH}]"}, ["x"]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.random.randint(2, 9)):
            self.pool.append(self.random.choice(steps)(self.pick()))
        returned = dict.fromkeys([self.pool[-1], *self.random.sample(self.pool, self.random.randint(0, 2))])
        self.outputs = {self.add(f"Identity({each})"): self.inputs["x"] for each in returned}
        if self.random.random() < 0.2:
            self.inputs["count"] = "int64"
            self.outputs[self.add(f"Add(count, {self.weight(np.int64(7))})")] = "int64"
        if self.random.random() < 0.2:
            mean = f"ReduceMean<keepdims=0>({self.add(f'Abs({self.pick()})')}, {self.sizes(0)})"
            self.outputs[self.add(mean)] = f"float[{self.axes.removeprefix('batch, ')}{WIDTH}]"

    def model(self):
        ports = (
            ", ".join(f"{kind} {name}" for name, kind in side.items()) for side in (self.inputs, self.outputs)
        )
        return parsed("net ({}) => ({}) {{ {} }}".format(*ports, "\n".join(self.lines)), 18, **self.weights)

    def batch(self, rows, length):
        shape = {None: [rows], 5: [rows, 5], "length": [rows, length]}[self.length]
        made = {
            "x": self.floats(*shape, WIDTH),
            "ids": self.numbers.integers(TOKENS, size=shape),
            "flag": np.array(self.random.random() < 0.5),
            "count": np.array(self.random.randrange(100)),
        }
        return {name: made[name] for name in self.inputs}

    def pick(self):
        return self.random.choice(self.pool[-3:])

    def floats(self, *shape):
        return self.numbers.standard_normal(shape, np.float32)

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def add(self, call):
        self.lines.append(f"{(name := self.name())} = {call}")
        return name

    def weight(self, values):
        self.weights[name := self.name()] = values
        return name

    def sizes(self, *values):
        return self.weight(np.array(values, np.int64))

    def matrix(self):
        if not self.matrices or self.random.random() < 0.6:
            self.matrices.append(self.weight(self.floats(WIDTH, WIDTH) / np.float32(math.sqrt(WIDTH))))
        return self.random.choice(self.matrices)

    def step_linear(self, x):
        product = self.add(f"MatMul({x}, {self.matrix()})")
        return (
            self.add(f"Add({product}, {self.weight(self.floats(WIDTH))})")
            if self.random.random() < 0.5
            else product
        )

    def step_gemm(self, x):
        flat = self.add(f"Reshape({x}, {self.sizes(-1, WIDTH)})") if self.length else x
        options = f"transB={self.random.randint(0, 1)}, alpha={self.random.choice([1.0, 1.0, 0.5])}"
        result = self.add(f"Gemm<{options}>({flat}, {self.matrix()})")
        return self.add(f"Reshape({result}, {self.add(f'Shape({x})')})") if self.length else result

    def step_tied(self, x):
        return self.add(f"MatMul({x}, {self.add(f'Transpose({self.matrix()})')})")

    def step_activation(self, x):
        op = self.random.choice(
            ["Relu", "Tanh", "Sigmoid", "Neg", "Erf", "Softplus", "LeakyRelu", "HardSwish", "Abs"]
        )
        return self.add(f"{op}({x})")

    def step_join(self, x):
        other = self.add(f"Sigmoid({self.pick()})")
        return self.add(f"{self.random.choice(['Add', 'Mul', 'Max', 'Sub'])}({x}, {other})")

    def step_norm(self, x):
        gain, bias = self.weight(1 + self.floats(WIDTH) / 4), self.weight(self.floats(WIDTH))
        skip = self.add(
            "Sigmoid(x)"
        )  # With x itself, the sum could be x - x, whose norm is all rounding error.
        return self.add(f"LayerNormalization({self.add(f'Add({x}, {skip})')}, {gain}, {bias})")

    def step_softmax(self, x):
        return self.add(f"Add({self.add(f'Softmax({x})')}, {self.pick()})")

    def step_clip(self, x):
        low, high = (self.weight(np.float32(each)) for each in (-1.5, 2))
        return self.add(
            f"Where({self.add(f'Greater({x}, {low})')}, {self.add(f'Clip({x}, {low}, {high})')}, {low})"
        )

    def step_halves(self, x):
        self.lines.append(
            f"{(a := self.name())}, {(b := self.name())} = Split<axis=-1>({x}, {self.sizes(6, 10)})"
        )
        return self.add(f"Concat<axis=-1>({b}, {self.add(f'Neg({a})')})")

    def step_rows(self, x):
        """They pass through twice as many."""
        both = self.add(f"Concat<axis=0>({x}, {self.add(f'Neg({self.pick()})')})")
        norm = self.add(f"LayerNormalization({both}, {self.weight(np.ones(WIDTH, np.float32))})")
        mixed = self.add(f"{self.random.choice(['Add', 'Max'])}({norm}, {both})") if x == "x" else both
        return self.add(f"Slice({mixed}, {self.sizes(0)}, {self.add(f'Shape<end=1>({x})')})")

    def step_attention(self, x):
        keys = self.add(f"Transpose<perm={[0, 2, 1] if self.length else [1, 0]}>({self.step_linear(x)})")
        scores = self.add(f"Div({self.add(f'MatMul({x}, {keys})')}, {self.weight(np.float32(WIDTH))})")
        weights = self.add(f"Softmax({scores})")
        return self.add(f"Add({self.add(f'MatMul({weights}, {x})')}, {x})")

    def step_convolution(self, x):
        channels = self.add(
            f"Transpose<perm=[0, 2, 1]>({x})" if self.length else f"Unsqueeze({x}, {self.sizes(2)})"
        )
        kernel = self.weight(self.floats(WIDTH, WIDTH, 3) / np.float32(math.sqrt(2 * WIDTH)))
        y = self.add(f"Conv<pads=[1, 1]>({channels}, {kernel})")
        if self.random.random() < 0.5:
            statistics = (self.weight(1 + self.floats(WIDTH) ** 2 / 4) for _ in range(4))
            y = self.add(f"BatchNormalization({y}, {', '.join(statistics)})")
        return self.add(
            f"Transpose<perm=[0, 2, 1]>({y})" if self.length else f"Squeeze({y}, {self.sizes(2)})"
        )

    def step_embedding(self, x):
        self.inputs["ids"] = f"int64[{self.axes.removesuffix(', ')}]"
        return self.add(f"Add({self.add(f'Gather({self.weight(self.floats(TOKENS, WIDTH))}, ids)')}, {x})")

    def step_branch(self, x):
        def body(call):
            return f"{self.name()} () => ({self.inputs['x']} {(name := self.name())}) {{ {name} = {call} }}"

        self.inputs["flag"] = "bool"
        branches = (
            body(self.random.choice([f"Tanh({x})", f"MatMul({x}, {self.matrix()})"])),
            body(f"Neg({self.pick()})"),
        )
        return self.add("If<then_branch = {}, else_branch = {}>(flag)".format(*branches))

    def settings(self, calibration):
        """Gives a spec's keys, and the type that they compute in."""
        choose, ops = self.random.choice, sorted({node.op_type for node in self.model().graph.node})
        found = {"backend": choose(["onnxruntime", "openvino"])}
        dtype = choose(["float32"] * 3 + ["float16", "int8"])
        if dtype == "float16":
            found["precision"] = {"compute": dtype, "clip": choose([False, False, True])}
        if dtype == "int8":
            activations = choose(["float", "dynamic", "static"])
            found["quantization"] = {"weights": dtype, "activations": activations, "reduce_range": True}
            found["quantization"] |= {"calibration": [calibration]} if activations == "static" else {}
        found["fusion"] = choose(
            [{}, {}, {"blocklist": [f"onnx::{choose(ops)}"]}, {"max_group_size": choose([2, 5])}]
        )
        return found | choose([{}, {}, {"tolerance": BOUNDS[dtype]}]), dtype


def stock(file):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(file, options)
    return lambda given: session.run(None, given)


def error_of(found, expected):
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if expected.dtype.kind == "i":
        return 0 if np.array_equal(found, expected) else math.inf
    distance = np.linalg.norm(found - expected) / max(
        np.linalg.norm(expected), 0.1 * math.sqrt(expected.size)
    )
    return distance if np.isfinite(distance) else math.inf


def judge(seed):
    """Gives "right", "refused" or "wrong", and the detail. Any other exception is a crash."""
    graph = Graph(seed)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        file, built, dumped, calibration = (
            Path(scratch, each) for each in ("m.onnx", "built", "d.onnx", "real")
        )
        onnx.save(graph.model(), file)
        calibration.mkdir()
        for number, flag in enumerate((True, False)):
            flags = {"flag": np.array(flag)} if "flag" in graph.inputs else {}
            np.savez(calibration / f"{number}.npz", **graph.batch(48, 6) | flags)
        settings, dtype = graph.settings(str(calibration))
        spec, source = compilespec.CompileSpec.from_dynamic(settings), stock(file)
        try:
            launched = compilespec.launch(spec, file)
            compilespec.build(spec, file, built)
            served = compilespec.launch(built)
            compilespec.dump(spec, file, dumped)
            ways = {
                "launch": lambda given: launched(**given).values(),
                "build": lambda given: served(**given).values(),
                "dump": stock(dumped),
            }
            for given in (graph.batch(*sizes) for sizes in ((4, 3), (1, 7), (7, 9), (7, 9), (40, 24))):
                for way, run in ways.items():
                    found = max(map(error_of, run(given), source(given)))
                    if found > BOUNDS[dtype]:
                        return (
                            "wrong",
                            f"seed {seed}: the {way} is off by {found:.2g} at {given['x'].shape}: {settings}",
                        )
        except compilespec.SpecError as refusal:
            return "refused", f"seed {seed}: {refusal.diagnostics[0].message}: {settings}"
    return "right", ""
