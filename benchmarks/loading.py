"""Loading a spec, beside peers that read the same files into an equivalent schema.

Needs the `bench` extra. Run: python benchmarks/loading.py
"""

import compileall
import dataclasses
import functools
import gc
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import pydantic
import pydantic_settings
import yaml
from omegaconf import OmegaConf

import compilespec

USUAL_SETS, LARGE_SETS = 5, 1000

# The keys of CompileSpec, as a peer's user would declare them. Peers check no rule and keep no line.
PEER_SCHEMA = """
from dataclasses import field
from typing import Any
{preamble}

@dataclass
class Input:
    dtype: str = "float32"
    shape: list[int] = field(default_factory=list)
    name: str | None = None
    scale: float | None = None
    offset: int | None = None

@dataclass
class Selector:
    op: str | None = None
    module: str | None = None
    module_class: str | None = None
    node: str | None = None

@dataclass
class Precision:
    compute: str = "float32"
    keep_io_types: bool = True
    clip: bool = False
    keep_fp32: list[Selector] = field(default_factory=list)

@dataclass
class PrecisionOverrides:
    compute: str | None = None
    keep_io_types: bool | None = None
    clip: bool | None = None
    keep_fp32: list[Selector] | None = None

@dataclass
class Quantization:
    weights: str | None = None
    activations: str = "float"
    reduce_range: bool = False
    calibration: list[str] = field(default_factory=list)
    keep_float: list[Selector] = field(default_factory=list)

@dataclass
class QuantizationOverrides:
    weights: str | None = None
    activations: str | None = None
    reduce_range: bool | None = None
    calibration: list[str] | None = None
    keep_float: list[Selector] | None = None

@dataclass
class Fusion:
    blocklist: list[Selector] = field(default_factory=list)
    min_group_size: int = 1
    max_group_size: int | None = None
    start_index: int | None = None
    end_index: int | None = None

@dataclass
class Verify:
    outputs: list[str] = field(default_factory=list)
    every: int | None = None

@dataclass
class Padding:
    mask: str | None = None
    skip: bool = False

@dataclass
class Glow:
{glow}

@dataclass
class GlowOverrides:
{glow_overrides}

@dataclass
class Profile:
    name: str | None = None
    input_sets: list[list[Input]] = field(default_factory=list)
    axes: dict[str, Any] | None = None
    precision: PrecisionOverrides | None = None
    quantization: QuantizationOverrides | None = None
    devices: list[str] | None = None
    replicas: int | None = None
    backend_options: dict[str, Any] | None = None
    glow: GlowOverrides | None = None

@dataclass
class Spec:
    bc_version: int = 1
    backend: str = "eager"
    backend_options: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    devices: list[str] = field(default_factory=list)
    replicas: int = 1
    lazy: bool = False
    tolerance: float | None = None
    metric: str = "relative_l2"
    verify: Verify | None = None
    padding: Padding | None = None
    precision: Precision | None = None
    quantization: Quantization | None = None
    fusion: Fusion | None = None
    axes: dict[str, Any] | None = None
    profiles: list[Profile] = field(default_factory=list)
    glow: Glow | None = None
"""
STANDARD = "from dataclasses import dataclass"
PYDANTIC = """import pydantic.dataclasses
dataclass = pydantic.dataclasses.dataclass(frozen=True, config={"extra": "forbid"})"""
BARE_SCRIPT = """
import sys, pydantic, yaml
from with_pydantic import Spec
pydantic.TypeAdapter(Spec).validate_python(yaml.load(open(sys.argv[1], "rb"), yaml.CSafeLoader))
"""
OUR_SCRIPT = "import sys, compilespec; compilespec.load(sys.argv[1])"


def peer_module(folder: Path, name: str, preamble: str) -> type:
    defaults = dataclasses.asdict(compilespec.GlowSettings())
    types = {key: "list[int]" if value == () else type(value).__name__ for key, value in defaults.items()}
    glow = [
        f"    {key}: {types[key]} = {'field(default_factory=list)' if value == () else repr(value)}"
        for key, value in defaults.items()
    ]
    overrides = [f"    {key}: {kind} | None = None" for key, kind in types.items()]
    source = PEER_SCHEMA.format(preamble=preamble, glow="\n".join(glow), glow_overrides="\n".join(overrides))
    (folder / f"{name}.py").write_text(source)
    return __import__(name).Spec


def write_spec(folder: Path, sets: int) -> Path:
    """Every setting is spelt out, so that the usual file is about 2.5 KB."""
    data = compilespec.CompileSpec(backend="onnxruntime", tolerance=0.01).to_dynamic()
    data["backend_options"] = {"intra_op_num_threads": 2}
    data["precision"].update(compute="float16", keep_fp32=[{"op": "aten::layer_norm"}, {"module": "head"}])
    data["fusion"]["blocklist"] = [{"op": "aten::gelu"}]
    names = ("input_ids", "attention_mask")
    rows = [
        [{"name": name, "dtype": "int64", "shape": [1, size + 1]} for name in names] for size in range(sets)
    ]
    data["profiles"] = [{"name": "text", "input_sets": rows}]
    path = folder / f"{sets}.yaml"
    path.write_text(yaml.safe_dump(data, sort_keys=False, default_flow_style=None))
    return path


def medians(rounds: int, *jobs: Callable[[], object]) -> list[float]:
    """Seconds for each job. The rounds are interleaved, so that a busy machine slows all alike."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds):
        for job, taken in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def peak_memory(job: Callable[[], object]) -> int:
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def report(what: str, first: float, second: float, target: str, unit: str = "ms") -> None:
    scale = 1e3 if unit == "ms" else 2**-20
    print(
        f"{what}: {first * scale:.2f} / {second * scale:.2f} {unit} = {first / second:.2f} (target {target})"
    )


def time_refusals(folder: Path) -> None:
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    files = {
        "100 MB.yaml": "#" * 10**8,
        "100,000 deep.yaml": "[" * 100_000,
        "100,000 deep.json": "[" * 100_000,
        "alias bomb.yaml": f"a0: &a0 x\n{aliases}",
        "five million values.json": "[" + "{}," * 5_000_000 + "0]",
        "a million items.yaml": "[" + "0," * 1_000_001 + "]",
        "900,000 bad values.yaml": "backend: eager\ndevices:\n" + "- 1\n" * 900_000,
        "900,000 unknown keys.yaml": "".join(f"k{n}: {n}\n" for n in range(900_000)),
        "450,000 faulty mappings.yaml": "backend: eager\nprofiles:\n" + "- a: 1\n" * 450_000,
        "a million keys.yaml": "backend_options:\n" + "".join(f" k{n}: 0\n" for n in range(1_000_001)),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
        [seconds] = medians(3, functools.partial(compilespec.validate, folder / name))
        print(f"refusing {name}: {seconds:.3f} s (target at most 2)")


def time_upgrade(folder: Path) -> None:
    """The whole command, on copies of the example launcher's file of an older version."""
    launcher = Path(__file__).parents[1] / "examples/launcher"
    paths = [folder / f"app-{number}.yaml" for number in range(200)]
    for path in paths:
        path.write_text((launcher / "app-v2.yaml").read_text())
    command = [sys.executable, "-m", "compilespec", "upgrade", "--cls", "settings:App", *paths]
    [seconds] = medians(1, lambda: subprocess.run(command, cwd=launcher, check=True, capture_output=True))
    print(f"upgrading 200 files: {seconds:.2f} s (target at most 5)")


def main(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    plain_spec = peer_module(folder, "with_dataclasses", STANDARD)
    pydantic_spec = peer_module(folder, "with_pydantic", PYDANTIC)
    adapter, structured = pydantic.TypeAdapter(pydantic_spec), OmegaConf.structured(plain_spec)
    usual, large, huge = (write_spec(folder, sets) for sets in (USUAL_SETS, LARGE_SETS, 10 * LARGE_SETS))

    class Base(pydantic_settings.BaseSettings):
        @classmethod
        def settings_customise_sources(cls, settings_cls, **_):
            return (pydantic_settings.YamlConfigSettingsSource(settings_cls, usual),)

    fields = {field.name: (field.type, ...) for field in dataclasses.fields(pydantic_spec)}
    settings = pydantic.create_model("Spec", __base__=Base, **fields)

    def ours(path: Path) -> Callable[[], object]:
        return lambda: compilespec.load(path)

    def process(script: str) -> Callable[[], object]:
        return lambda: subprocess.run([sys.executable, "-c", script, usual], cwd=folder, check=True)

    def with_libyaml() -> object:
        return adapter.validate_python(yaml.load(large.read_bytes(), yaml.CSafeLoader))

    def with_omegaconf() -> object:
        return OmegaConf.to_object(
            OmegaConf.merge(structured, OmegaConf.load(large, max_yaml_expanded_nodes=None))
        )

    for modules in (folder, Path(compilespec.__file__).parent):  # As an installation would.
        compileall.compile_dir(modules, quiet=1)
    compilespec.load(usual)
    gc.collect()
    report("CSafeLoader and pydantic / ours, large", *medians(15, with_libyaml, ours(large)), "at least 3")
    report("OmegaConf / ours, large", *medians(3, with_omegaconf, ours(large)), "at least 30")
    report("pydantic-settings / ours, usual", *medians(200, settings, ours(usual)), "at least 5")
    report("ten times the input, time", *medians(7, ours(huge), ours(large)), "at most 15")
    report(
        "ten times the input, memory", peak_memory(ours(huge)), peak_memory(ours(large)), "at most 15", "MiB"
    )
    report(
        "our process / a bare one", *medians(31, process(OUR_SCRIPT), process(BARE_SCRIPT)), "at most 1.25"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
        time_refusals(Path(scratch))
        time_upgrade(Path(scratch))
