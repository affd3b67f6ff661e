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
        self._fault = ""  # why it cannot be written to
        self._has_warned = self._has_grown = False
        self._held = contextlib.ExitStack()
        self._end = weakref.finalize(self, self._held.close)
        self._limit, self._lease = cache_limit(), Lease(self.folder, self._held) if self.folder else None
        self._found: dict[str, Path] = {}
        self._scratch: Path | None = None

    def file(self, key: str, name: str, write: Callable[[Path], object]) -> Path:
        """The file `name` of the entry with this key. `write` makes it, and any others, if it is missing."""
        if key not in self._found or not (self._found[key] / name).exists():
            entry = self._shared(key, name, write)
            if entry is None and self._fault and not self._has_warned:
                self._has_warned = True
                message = f"cannot write to the cache in {self.folder}: {self._fault}"
                hint = "set COMPILESPEC_CACHE_DIR to another folder, or switch the cache off"
                self._warnings.append(warning("cache-not-writable", message, hint=hint))
            self._found[key] = entry or self._private(key, name, write)
        return self._found[key] / name

    def value(self, key: str, name: str, make: Callable[[], object]) -> Any:
        """Gives what `make` returns, by way of the JSON file `name` of the entry with this key."""
        return json.loads(self.file(key, name, lambda path: path.write_text(json.dumps(make()))).read_text())

    def shared_file(self, key: str, name: str, write: Callable[[Path], object]) -> Path | None:
        """Does as `file`, but gives None where later launches would not find the file."""
        if key not in self._found or not (self._found[key] / name).exists():  # It may have been cleared.
            if (entry := self._shared(key, name, write, is_mapped=True)) is None:
                return None
            self._found[key] = entry
        return self._found[key] / name

    def close(self) -> None:
        """Gives up its entries, and deletes its temporary files."""
        self._end()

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

    def _shared(
        self, key: str, name: str, write: Callable[[Path], object], is_mapped: bool = False
    ) -> Path | None:
        if self.folder is None or self._lease is None:
            return None
        entry = self.folder / f"compilespec-{key}"
        self._lease.add(entry)
        if is_intact(entry):
            return entry
        if self._fault:
            return None
        try:
            publish(entry, name, write, is_mapped)
            self._has_grown = True
        except OSError as fault:
            self._fault = fault.strerror or str(fault)
            return None
        return entry

    def _private(self, key: str, name: str, write: Callable[[Path], object]) -> Path:
        try:
            if self._scratch is None:
                self._scratch = self._held.enter_context(scratch_folder())
            entry = self._scratch / key
            entry.mkdir(parents=True, exist_ok=True)
            write(entry / name)
        except OSError as fault:
            message = f"cannot write a temporary file: {fault.strerror or fault}"
            raise SpecError(error("cannot-write", message, hint="set TMPDIR to another folder")) from fault
        return entry
