"""What a backend provides, and what it is given. Importing this module loads no ML framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from compilespec.runtime.forks import reopener as reopener

# A backend traces inside `quietly()`: torch's tracers, and the filters of warnings, are the whole process's.
from compilespec.runtime.libraries import quietly as quietly

if TYPE_CHECKING:
    from torch.export import ExportedProgram

Write = Callable[[Path], object]
# Every released plug-in has these, so the list can never grow. Later members are defaulted here.
REQUIRED_MEMBERS = (
    "requires",
    "arrays",
    "devices",
    "precisions",
    "version",
    "find_devices",
    "compile",
)
OPTIONAL_MEMBERS: dict[str, Any] = {
    "supports": lambda operator: True,  # whether it takes an operator; the plan leaves out those it does not
    "options": None,  # a settings class of any kind for `backend_options`
    "options_schema": {"type": "object", "additionalProperties": False},  # or else their JSON Schema
    "check": lambda spec, model: (),  # its own rules, which yield diagnostics; `model` may be None
    "native_options": None,  # from a `Target` to its `NativeOptions`
    "formats": ("torch",),  # of the models that it takes; of an "onnx" one, a group has only its file
    "quantisations": (),  # the values of `quantization.activations` that it takes, in a group's ONNX file
    "serves_with": None,  # the modules that serving a build needs; None stands for `requires`
    "objections": lambda demand: {},  # for each setting that it cannot meet in a `Demand`, why not
    "listed_names": lambda: (),  # what its installed library takes, beyond the catalogue in `options_schema`
    "why_absent": lambda device: None,  # a hint, for a device that `find_devices` did not give
    "fails_by_operator": False,  # after a failed compile, the operators that fail alone are left out
    "takes_device_tensors": False,  # though its arrays are NumPy's, `run` takes torch tensors on its GPU
    "dumps_as": None,  # the suffix of a `cached_file` that is a whole program, which `dump` can then write
    "extra": None,  # of compilespec, that installs it
}


def optional(backend: object, member: str) -> Any:
    return getattr(backend, member, OPTIONAL_MEMBERS[member])


class Group(Protocol):
    """One fusion group, with the spec's precision and shapes applied. It mutates nothing.

    Each method does its work when it is called, so a backend that only needs cached files never loads torch.
    """

    def program(self) -> ExportedProgram:
        """It takes its inputs by position and returns a tuple. Either may hold Python numbers."""

    def example_inputs(self) -> Sequence[Any]:
        """Torch tensors, and numbers, that the program can run on."""

    def onnx_file(self) -> Path:
        """The program as an ONNX model. Its inputs are called `input:0`, `input:1` and so on."""

    def cached_file(self, name: str, write: Callable[[Path], object]) -> Path:
        """A file from the compile cache. If it is missing, `write` makes it, and any others beside it."""

    def host_file(self, name: str, write: Callable[[Path], object]) -> Path | None:
        """As `cached_file`, for a file that only makes a served build start faster, or share more memory.

        It is made on the serving host and never shipped. It is None where it would not be kept, or if
        `write` raises an exception.
        """


@dataclass(frozen=True, kw_only=True)
class Target:
    """What to compile a group for."""

    device: str  # one of those that `find_devices` returned
    precision: str  # the type of the group's operators: "float32", "float16" or "bfloat16"
    keeps_float32: bool = False  # some operators are in float32 all the same, and must not be lowered
    options: Any  # an object of the backend's `options` class, or a mapping that fits its `options_schema`
    shares_threads: bool = False  # other groups, or eager operators, run between this group's calls
    use_cache: bool = False  # if not, a backend with a cache of its own should bypass it
    activations: str | None = None  # with int8 weights: "float", "dynamic" or "static"
    # With `axes`: by its name in the ONNX file, the least, typical and largest shape of each bounded input.
    shapes: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)


def target_key(target: Target) -> dict[str, Any]:
    """Gives plain data for the name of a compiled file. Builds hold such names, so it cannot gain a key."""
    if not isinstance(options := target.options, Mapping):
        from compilespec.core.declare.dynamic import fingerprint

        options = fingerprint(options)
    return {key: value for key, value in vars(target).items() if key != "shapes"} | {"options": options}


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a spec asks of one device, as far as that is known before anything is compiled."""

    device: str
    precision: str
    keeps_float32: bool
    options: Any  # as a `Target` has them
    copies: int  # of compiled groups, that will be loaded at once
    dynamic_axes: Mapping[str, int | None]  # with the largest size of each, if it has one
    on_host: bool  # it is to run here, so the backend's library may be imported
    activations: str | None = None  # as a `Target` has them


@dataclass(frozen=True, kw_only=True)
class Compiled:
    """A group that is ready to run, and what the backend says of it. Leave out what cannot be read back."""

    # From inputs to outputs, which a later call must not overwrite. One thread calls it at a time.
    run: Callable[[Sequence[Any]], Sequence[Any]]
    device: str | None = None
    precision: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    idle_options: Mapping[str, str] = field(default_factory=dict)  # those without effect here, and why
    # How many of each kind, "product" and "convolution", run as integers. It is called only for a report.
    count_integers: Callable[[], Mapping[str, int]] | None = None
    notes: Mapping[str, str] = field(default_factory=dict)  # for the row of an option, or of "precision"
    # For each part of the backend, such as a delegate, how many nodes of each operator it took.
    placement: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    # A forked process has none of its parent's threads. If `run` needs some, this is called there first. It
    # gives the `run` to use, or raises an exception that says why there is none.
    after_fork: Callable[[], Callable[[Sequence[Any]], Sequence[Any]]] | None = None


class NativeOptions(NamedTuple):
    """A `Target` as the backend's library takes it, for a launcher that calls that by itself."""

    keywords: dict[str, Any]  # of the library's own entry point
    applies: Sequence[str] = ()  # which of the target's "device", "precision" and "shapes" they carry
    idle_options: Mapping[str, str] = {}  # those without effect here, and why


class Backend(Protocol):
    """Register a class under the entry-point group `compilespec.backends`. It is called with no arguments.

    `register_backend` does the same for one process. It may also have any of `OPTIONAL_MEMBERS`.
    """

    @property
    def requires(self) -> Sequence[str]:
        """The top-level modules that must be installed."""

    @property
    def arrays(self) -> str:
        """What `Compiled.run` takes and returns: "numpy" or "torch"."""

    @property
    def devices(self) -> Sequence[str]:
        """The kinds of device that it supports, such as "cuda" and "cpu", best first."""

    @property
    def precisions(self) -> Sequence[str]:
        """The values of `precision.compute` that it supports."""

    def version(self) -> str:
        """The library's version, which is part of the cache key."""

    def find_devices(self) -> Sequence[str]:
        """The devices that it can use on this host, as a spec writes them: "cpu", "cuda:0"."""

    def compile(self, group: Group, target: Target) -> Compiled:
        """Compile one group, once for each replica. An exception is reported as the backend's refusal."""
