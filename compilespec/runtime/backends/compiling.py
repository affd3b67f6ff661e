"""The `compile` stage: hands a job's groups to the backend, and says what came back."""

import dataclasses
import functools
import logging
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from compilespec.accuracy.arrays import is_array, is_tensor, to_numpy
from compilespec.accuracy.samples import Results, Sample
from compilespec.core.diagnostics import MASK, Diagnostic, SpecError, error
from compilespec.core.report import Outcome, plain
from compilespec.model.wording import FALLBACK_NAMES, count_of, list_some
from compilespec.runtime import calls, forks
from compilespec.runtime.backends import FALLBACK_BACKENDS, find_backend, options_for
from compilespec.runtime.backends.protocol import Backend, Compiled, Group, Target, optional
from compilespec.runtime.jobs import Job, Reads
from compilespec.runtime.libraries import reason
from compilespec.runtime.steps import GroupEntry, JobSteps, list_kinds
from compilespec.runtime.tensors import has_nan, to_torch, zeroed
from compilespec.spec.devices import ANY, split_device

log = logging.getLogger(__name__)

COMPILE = Reads("backend", "backend_options", "devices", "precision.compute")
_ACTIVATIONS = ("quantization", "activations")
_AN_OPERATOR = re.compile(r"\b(aten|prims?|onnx)(::|\.)\w|\bnode_\w")
Groups = Callable[[int, Target], Group]  # by position in the manifest


class _Link(NamedTuple):
    entry: GroupEntry
    target: Target
    compiled: Compiled
    convert: Callable[[Any], Any]  # to the kind of array that it takes
    freed: list[str]


def describe_placement(groups: Iterable[Compiled]) -> str:
    """Which part of the backend took which operators."""
    taken: dict[str, Counter[str]] = {}
    for compiled in groups:
        for part, ops in compiled.placement.items():
            taken.setdefault(part, Counter()).update(ops)
    return "; ".join(
        f"{part} took {count_of(ops.total(), 'node')}"
        + (f" ({', '.join(f'{count} {op}' for op, count in ops.most_common())})" if ops else "")
        for part, ops in taken.items()
    )


def _fallback_device(backend: Backend, manifest: JobSteps, device: str) -> str:
    """Chooses where fallback operators run: on the backend's device, if tensors can stay there."""
    if device == "cpu" or manifest.format != "torch" or all(each.compiled for each in manifest.groups):
        return "cpu"
    can_share = optional(backend, "takes_device_tensors") and device in find_backend("eager").find_devices()
    return _torchs(device) if backend.arrays == "torch" or can_share else "cpu"


def _torchs(device: str) -> str:
    """Gives the CPU for a plug-in's own kind of device, on which torch can put no tensor."""
    import torch

    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError):
        return "cpu" if split_device(device)[0] not in ("cuda", "xpu", "mps") else device
    return device


def _converter(backend: Backend, device: str) -> Callable[[Any], Any]:
    if backend.arrays == "torch":
        return functools.partial(to_torch, device=_torchs(device))
    if device == "cpu" or not optional(backend, "takes_device_tensors"):
        return to_numpy
    return lambda value: value if is_tensor(value) and str(value.device) == device else to_numpy(value)


def _is_identifier_in(text: str, name: str) -> bool:
    """Looks for a name in a message. One that is also a word, such as `mode`, counts only in quotes."""
    is_word = name.isalpha() and name.islower()
    pattern = f"['\"`]{name}['\"`]" if is_word else rf"(?<![\w.]){re.escape(name)}(?!\w)"
    return bool(re.search(pattern, text))


class CompiledJob:
    """A job's groups, compiled for one device. They run in order, for one call at a time."""

    def __init__(
        self,
        job: Job,
        interface: calls.Interface,
        backend: Backend,
        manifest: JobSteps,
        groups: Groups,
        device: str,
        use_cache: bool,
        check_files: Callable[[], None] = lambda: None,
    ) -> None:
        """`check_files` raises if a file that the groups map has changed."""
        self._settings = settings = COMPILE.of(job.spec)
        self.job, self.interface, self.manifest, self.device = job, interface, manifest, device
        self._lock, self._process, self._check_files = threading.Lock(), os.getpid(), check_files
        self._links: list[_Link] = []
        self._groups = groups  # It owns their temporary files, which must outlive the links that map them.
        forks.never_free_in_a_fork(self)
        compute = settings.precision.compute
        rest, rest_options = FALLBACK_BACKENDS[manifest.format]
        options = (
            options_for(backend, settings.backend_options)
            if any(each.compiled for each in manifest.groups)
            else {}
        )
        rest_device = _fallback_device(backend, manifest, device)
        for index, (entry, freed) in enumerate(zip(manifest.groups, manifest.last_uses(), strict=True)):
            is_lowered = compute != "float32" and compute in entry.float_types
            is_lowered &= entry.compiled or manifest.format == "torch"  # The other rounds through casts.
            target = Target(
                device=device if entry.compiled else rest_device,
                precision=compute if is_lowered else "float32",
                keeps_float32=is_lowered and "float32" in entry.float_types,
                options=options if entry.compiled else rest_options,
                shares_threads=len(manifest.groups) > 1 or not entry.compiled,
                use_cache=use_cache,
                activations=entry.activations,
                shapes={f"input:{n}": each for n, each in enumerate(entry.shapes) if each},
            )
            runs_on = backend if entry.compiled else find_backend(rest)
            log.info("Compiling step %d of %d for %s", index + 1, len(manifest.groups), target.device)
            try:
                compiled = runs_on.compile(groups(index, target), target)
            except Exception as exception:
                raise SpecError(self._compile_fault(entry, target, exception)) from exception
            self._links.append(_Link(entry, target, compiled, _converter(runs_on, target.device), freed))

    @property
    def placement(self) -> str:
        return describe_placement(link.compiled for link in self._links)

    @property
    def stray_device(self) -> str | None:
        """Where the backend put a group, if that is not where it was told to."""
        devices = ((link.compiled.device, link.target.device) for link in self._links)
        return next((found for found, wanted in devices if found not in (None, wanted)), None)

    def outcomes(self, devices: tuple[str, ...]) -> Iterator[Outcome]:
        """Says what became of each setting. `devices` are all those that the job runs on."""
        settings = self._settings
        yield from self.manifest.outcomes
        is_readable = all(link.compiled.device for link in self._links)
        notes = ["the best device present"] if settings.devices == (ANY,) else []
        apart = [
            name for link in self._links if link.target.device not in devices for name in link.entry.operators
        ]
        if apart:
            notes.append(
                f"{FALLBACK_NAMES[self.manifest.format]} runs {count_of(len(apart), 'operator')} on cpu"
            )
        yield Outcome(
            ("devices",),
            devices if settings.devices == (ANY,) else settings.devices,
            "measured" if is_readable else "handed-over",
            "; ".join(notes),
        )

        path, compute = ("precision", "compute"), settings.precision.compute
        for entry, target, compiled, *_ in self._links:
            why = compiled.notes.get("precision", "")
            if compiled.precision not in (None, target.precision):
                note = f"{self._describe(entry)} computes in {compiled.precision} on {target.device}"
                yield Outcome(path, compiled.precision, "read-back", f"{note}: {why}" if why else note)
            elif compiled.precision is None and target.precision == compute:
                yield Outcome(path, None, "handed-over", why)

        yield from self._of_integers()

        if not settings.backend_options:
            yield Outcome(("backend_options",))
        for name, requested in plain(settings.backend_options).items():
            yield from self._of_option(name, requested)

    def _of_option(self, name: str, requested: Any) -> Iterator[Outcome]:
        path, groups = (
            ("backend_options", name),
            [link.compiled for link in self._links if link.entry.compiled],
        )
        if not groups:
            yield Outcome(path, note="the backend compiles nothing")
        partly = [each for each in groups if name in each.idle_options and name in each.options]
        if partly and isinstance(requested, list):  # An entry is in force if it is in any group.
            found = [entry for each in groups for entry in each.options.get(name, requested)]
            in_force = [entry for entry in requested if entry in found]
            yield Outcome(path, in_force, "read-back", idle=partly[0].idle_options[name])
            return
        for compiled in groups:
            note = compiled.notes.get(name, "")
            if name in compiled.idle_options:
                yield Outcome(path, note=compiled.idle_options[name])
            elif name in compiled.options:
                yield Outcome(
                    path, self._as_requested(name, requested, compiled.options[name]), "read-back", note
                )
            else:
                yield Outcome(path, None, "handed-over", note)

    def _as_requested(self, name: str, requested: Any, found: Any) -> Any:
        """Spells an option's read-back value as the request does, if they are equal. Secrets stay masked."""
        typed = next(link.target.options for link in self._links if link.entry.compiled)
        if isinstance(typed, Mapping):
            asked = typed.get(name, requested)
        else:
            from compilespec.core.declare.dynamic import parts_of
            from compilespec.core.declare.forms import FREE

            asked = parts_of(typed, FREE).get(name, (requested,))[0]
        if hasattr(asked, "get_secret_value"):
            return MASK if found in (asked, asked.get_secret_value()) else "another value"
        return requested if plain(found) == plain(asked) else found

    def _of_integers(self) -> Iterator[Outcome]:
        links = [link for link in self._links if link.entry.integers]
        wanted, found = Counter[str](), Counter[str]()
        for link in links:
            if link.compiled.count_integers is None:
                yield Outcome(_ACTIVATIONS, None, "handed-over")
                return
            wanted += Counter(link.entry.integers)
            found += Counter(link.compiled.count_integers()) & Counter(link.entry.integers)
        if links:
            mode = links[0].target.activations
            actual = mode if found == wanted else f"partly {mode}" if found else "float"
            note = f"{self._settings.backend} runs {list_kinds(found, of=wanted)} as integers"
            yield Outcome(_ACTIVATIONS, actual, "read-back", note)

    def call(self, inputs: Sequence[Any], state: Mapping[str, Any]) -> Results:
        """Runs the groups. It changes nothing: the writes are for the caller to apply."""
        values, writes = {**self.manifest.literals, **state}, self.interface.writes
        values.update(zip(self.interface.inputs, calls.lowered(self.job.input_set, inputs), strict=True))
        for name, operator in self.job.loses_nan.items():
            if has_nan(values[name]):
                message = (
                    f"{name} holds a NaN, which {self._settings.backend} may turn into a number in {operator}"
                )
                hint = "replace the NaN, or add such operators to fusion.blocklist"
                raise SpecError(error("call-failed", message, ("backend",), hint=hint))
        mask = values[str(self.job.spec.padding.mask)] if self.manifest.zeroed else None
        with self._lock:
            if self._process != os.getpid():
                self._links, self._process = list(map(self._forked, self._links)), os.getpid()
            self._check_files()
            try:
                self._run(values)
            finally:
                self._check_files()
        results = [values[name] for name in self.manifest.results]
        for index, axes in self.manifest.zeroed.items():
            at = len(writes) + int(index)
            results[at] = zeroed(results[at], mask, axes)
        return Results(results[len(writes) :], dict(zip(writes, results, strict=False)), self.device)

    def _run(self, values: dict[str, Any]) -> None:
        for entry, target, compiled, convert, freed in self._links:
            try:
                outputs = compiled.run([convert(values[name]) for name in entry.inputs])
                if is_array(outputs):  # Its rows would pass for the outputs.
                    raise TypeError("the backend's `run` must return a sequence of outputs, not one array")
                values.update(zip(entry.outputs, outputs, strict=True))
            except Exception as exception:
                raise SpecError(self._call_fault(entry, target, exception)) from exception
            for name in entry.numbers:
                if is_array(values[name]):
                    values[name] = values[name].item()
            for name in freed:
                del values[name]

    def _forked(self, link: _Link) -> _Link:
        if link.target.device != "cpu":
            raise forks.fork_refusal(
                f"the driver of {link.target.device} works only in the process that started it"
            )
        try:
            run = link.compiled.after_fork() if link.compiled.after_fork else link.compiled.run
        except Exception as exception:
            raise forks.fork_refusal(self._reason(exception)) from exception
        return link._replace(compiled=dataclasses.replace(link.compiled, run=run))

    def close(self) -> None:
        self._links = []

    def _compile_fault(self, entry: GroupEntry, target: Target, exception: Exception) -> list[Diagnostic]:
        rest = FALLBACK_NAMES[self.manifest.format]
        hint = f"add the operator that it names to fusion.blocklist, to have {rest} run it"
        if isinstance(exception, SpecError):
            return [
                dataclasses.replace(fault, path="backend", hint=hint)
                if fault.code == "export-failed"
                else fault
                for fault in exception.diagnostics
            ]
        why, backend = self._reason(exception), self._describe(entry)
        if refused := [
            name for name in self._settings.backend_options if entry.compiled and _is_identifier_in(why, name)
        ]:
            return [error("bad-option", f"{backend} refuses this: {why}", ("backend_options", refused[0]))]
        names_one = _AN_OPERATOR.search(why) or any(_is_identifier_in(why, each) for each in entry.operators)
        message = f"{backend} cannot compile {list_some(entry.operators)}: {why}"
        return [
            error(
                "compile-failed", message, ("backend",), hint=hint if entry.compiled and names_one else None
            )
        ]

    def _call_fault(self, entry: GroupEntry, target: Target, exception: Exception) -> Diagnostic:
        why = self._reason(exception)
        lacks_kernel = target.precision != "float32" and ("Half" in why or "BFloat16" in why)
        hint = "add that operator to precision.keep_fp32" if lacks_kernel else None
        operators = entry.operators
        where = (
            f"somewhere from {operators[0]} to {operators[-1]}"
            if len(operators) > 1
            else list_some(operators)
        )
        message = f"{self._describe(entry)} failed ({where}): {why}"
        return error("call-failed", message, ("backend",), hint=hint)

    def _reason(self, exception: Exception) -> str:
        from compilespec.core.declare.dynamic import secrets_in, unmasked
        from compilespec.core.declare.forms import FREE

        why = reason(exception)
        for _, secret in secrets_in(unmasked(self._settings.backend_options, "all", FREE)):
            why = why.replace(str(secret.get_secret_value()) or MASK, MASK)
        return why

    def _describe(self, entry: GroupEntry) -> str:
        return self._settings.backend if entry.compiled else FALLBACK_NAMES[self.manifest.format]


def on_each(copies: Sequence[CompiledJob]) -> Callable[[Sample], list[Results]]:
    """Makes the callable that an evaluator takes."""
    return lambda sample: [copy.call(sample.values, sample.state) for copy in copies]
