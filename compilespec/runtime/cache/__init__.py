"""The compile cache. An entry is checked whenever it is read, and a damaged one is made again."""

import contextlib
import hashlib
import json
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn, warning
from compilespec.runtime.cache.entries import cache_folder, is_intact, publish
from compilespec.runtime.cache.scratch import scratch_folder
from compilespec.runtime.cache.upkeep import Lease, cache_limit, evict
from compilespec.runtime.libraries import tracing_lock


def make_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class Cache:
    """One launch's use of the cache. Switched off, it keeps its files in a temporary folder."""

    def __init__(self, is_enabled: bool, is_shared: bool) -> None:
        self.is_enabled = is_enabled
        self.folder = cache_folder() if is_shared else None
        self._warnings: list[Diagnostic] = []
        self.use = ""  # for the report: "from the cache", or "compiled anew"
        self._is_writable, self._has_grown = True, False
        self._limit, self._lease = cache_limit(), Lease(self.folder) if self.folder else None
        self._found: dict[str, Path] = {}
        self._scratch: Path | None = None

    def file(self, key: str, name: str, write: Callable[[Path], object]) -> Path:
        """The file `name` of the entry with this key. `write` makes it, and any others, if it is missing."""
        if key not in self._found or not (self._found[key] / name).exists():
            self._found[key] = self._shared(key, name, write) or self._private(key, name, write)
        return self._found[key] / name

    def value(self, key: str, name: str, make: Callable[[], object]) -> Any:
        """Gives what `make` returns, by way of the JSON file `name` of the entry with this key."""
        return json.loads(self.file(key, name, lambda path: path.write_text(json.dumps(make()))).read_text())

    def has(self, key: str) -> bool:
        return key in self._found or (
            self.folder is not None and (self.folder / f"compilespec-{key}").exists()
        )

    def finish(self) -> None:
        """Gives any warnings, which no setting causes, so `strict` spares them. Evicts if it has grown."""
        faults, self._warnings = self._warnings, []
        with tracing_lock if faults else contextlib.nullcontext():  # A thread that traces mutes warnings.
            raise_or_warn(faults)
        if self.folder and self._has_grown:
            self._has_grown = False
            evict(self.folder, self._limit)

    def _shared(self, key: str, name: str, write: Callable[[Path], object]) -> Path | None:
        if self.folder is None or self._lease is None:
            return None
        entry = self.folder / f"compilespec-{key}"
        self._lease.add(entry)
        if is_intact(entry):
            return entry
        if not self._is_writable:
            return None
        try:
            publish(entry, name, write)
            self._has_grown = True
        except OSError as fault:
            self._is_writable = False
            message = f"cannot write to the cache in {self.folder}: {fault.strerror or fault}"
            hint = "set COMPILESPEC_CACHE_DIR to another folder, or switch the cache off"
            self._warnings.append(warning("cache-not-writable", message, hint=hint))
            return None
        return entry

    def _private(self, key: str, name: str, write: Callable[[Path], object]) -> Path:
        try:
            if self._scratch is None:
                held = contextlib.ExitStack()
                self._scratch = held.enter_context(scratch_folder())
                weakref.finalize(self, held.close)
            entry = self._scratch / key
            entry.mkdir(parents=True, exist_ok=True)
            write(entry / name)
        except OSError as fault:
            message = f"cannot write a temporary file: {fault.strerror or fault}"
            raise SpecError(error("cannot-write", message, hint="set TMPDIR to another folder")) from fault
        return entry
