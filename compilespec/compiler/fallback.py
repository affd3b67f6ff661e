"""Finds the operators that made an export or a compile fail, by trying each alone."""

import logging
from collections.abc import Mapping, Sequence

from compilespec.compiler.cut import Cut, JobFiles
from compilespec.core.diagnostics import SpecError
from compilespec.model.plan import alike_operators, each_alone
from compilespec.runtime.backends import options_for
from compilespec.runtime.backends.protocol import Target, optional
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.libraries import reason
from compilespec.spec.plug_ins import class_of_options

log = logging.getLogger(__name__)


def known_refusals(cut: Cut) -> dict[str, str]:
    """Gives the refusals that an earlier launch cached, so that a warm one need not fail first."""
    return _stored(cut, {}) if cut.files.cache.has(_key(cut)) else {}


def find_refusals(cut: Cut, failure: SpecError) -> dict[str, str]:
    """Gives the reason for each refused operator, by its name. It is empty if no one operator is to blame."""
    tries_compiling = optional(cut.files.backend, "fails_by_operator")
    is_export = failure.diagnostics[0].code == "export-failed"
    if not is_export and not (failure.diagnostics[0].code == "compile-failed" and tries_compiling):
        return {}
    log.info("Finding the operators that %s cannot take", cut.files.job.spec.backend)
    kinds = alike_operators(cut.plan)
    found = _refused(cut, kinds)
    if not found and is_export:  # Removing a write adds nodes, which set one operator apart from its like.
        found = _refused(cut, {name: [name] for names in kinds.values() for name in names[1:]})
    return found and _stored(cut, found)


def _key(cut: Cut) -> str:
    return make_key(cut.key, cut.files.backend_key, "refused")


def _stored(cut: Cut, found: dict[str, str]) -> dict[str, str]:
    stored: dict[str, str] = cut.files.cache.value(
        _key(cut), "refused.json", lambda: found or _refused(cut, alike_operators(cut.plan))
    )
    return found | stored


def _refused(cut: Cut, kinds: Mapping[str, Sequence[str]]) -> dict[str, str]:
    files = cut.files
    found: dict[str, str] = {}
    scratch = JobFiles(files.job, files.backend, Cache(False, False), files.interface, files.state_names)
    scratch.lowered = files.lowered
    alone = Cut(scratch, each_alone(cut.plan, kinds))
    # With no option and on the CPU, so that no operator is blamed for either.
    is_typed, spec = class_of_options(files.backend), files.job.spec  # Such a class may require some.
    options = options_for(files.backend, spec.backend_options if is_typed else {})
    device = "cpu" if "cpu" in files.backend.devices else files.job.devices[0]
    target = Target(device=device, precision="float32", options=options)
    for index, entry in enumerate(alone.manifest.groups):
        if entry.compiled:
            try:
                group = alone.group(index, target)
                if optional(files.backend, "fails_by_operator"):
                    files.backend.compile(group, target)
                else:  # Its own failures are for it to explain.
                    group.onnx_file()
            except Exception as exception:
                why = f"{files.job.spec.backend} cannot compile it: {reason(exception)}"
                why = exception.diagnostics[0].message if isinstance(exception, SpecError) else why
                found |= {name: why for first in entry.operators for name in kinds.get(first, ())}
    return found
