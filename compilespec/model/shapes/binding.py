"""Which entry of an input set describes which input. Globs are expanded here, and nowhere else."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from compilespec.core.diagnostics import Diagnostic, error, quoted
from compilespec.core.keypath import KeyPath
from compilespec.core.suggest import nearest
from compilespec.model.shapes.families import stem_glob
from compilespec.model.wording import list_some
from compilespec.spec.globs import is_glob, name_covers

if TYPE_CHECKING:
    from compilespec.spec.sections import Input


@dataclass(frozen=True)
class Binding:
    """Entries go by their positions in the set."""

    entries: Sequence[Input]
    inputs: Collection[str]
    named: dict[str, int]  # the entry that has each input's own name, or else the first glob over it
    matches: dict[int, list[str]]  # for each glob, those that it covers and that no entry names exactly
    unplaced: list[int]  # the entries that go by position

    @property
    def unclaimed(self) -> list[str]:
        """The inputs that are left for those."""
        return [name for name in self.inputs if name not in self.named]

    @property
    def positions(self) -> dict[str, int]:
        """The entry for each input. Positions mean nothing unless they come out even."""
        is_even = len(self.unplaced) == len(self.unclaimed) and all(self.matches.values())
        found = self.named | dict(zip(self.unclaimed, self.unplaced if is_even else (), strict=False))
        contested = {name for index in self.matches for name in self._lost_by(index)}
        return {name: found[name] for name in sorted(found, key=found.__getitem__) if name not in contested}

    @property
    def by_input(self) -> dict[str, Input]:
        return {name: self.entries[index] for name, index in self.positions.items()}

    def glob_faults(self, path: KeyPath) -> Iterator[Diagnostic]:
        for index, names in self.matches.items():
            glob, here = str(self.entries[index].name), (*path, index, "name")
            if taken := self._lost_by(index):
                rival = self.entries[self.named[taken[0]]].name
                message = f"{quoted(glob)} and {quoted(rival)} both match {list_some(taken)}"
                hint = "narrow one of them, or name those inputs exactly, which wins over a glob"
                yield error("input-name", message, here, hint=hint)
            elif not names and any(name_covers(glob, name) for name in self.inputs):
                message = f"every input that {quoted(glob)} matches has an entry of its own"
                yield error("input-name", message, here, hint="remove it")
            elif not names:
                message = f"{quoted(glob)} matches no input"
                message += f"; those without an entry are {list_some(self.unclaimed)}" * bool(self.unclaimed)
                yield error("input-name", message, here, hint=self._remedy(glob))

    def _lost_by(self, glob: int) -> list[str]:
        """Lists the inputs that this glob matches, and that an earlier one has taken."""
        return [name for name in self.matches[glob] if self.named[name] != glob]

    def _remedy(self, glob: str) -> str | None:
        meant = nearest(glob, dict.fromkeys(map(stem_glob, self.unclaimed)))
        return f"write {quoted(meant)}" if meant else None if self.unclaimed else "remove it"


def bind(entries: Sequence[Input], inputs: Collection[str]) -> Binding:
    """An entry that bears an input's name is that input, wherever it stands, and a glob takes its matches.

    The others take the remaining inputs in order, so a new name renames an input and never swaps two.
    """
    named: dict[str, int] = {}
    globs, unplaced = {}, []
    for index, entry in enumerate(entries):
        if is_glob(entry.name, inputs):
            globs[index] = str(entry.name)
        elif entry.name is not None and entry.name in inputs and entry.name not in named:
            named[entry.name] = index
        else:
            unplaced.append(index)
    free = [name for name in inputs if name not in named]
    matches = {index: [name for name in free if name_covers(glob, name)] for index, glob in globs.items()}
    for index, names in matches.items():
        for name in names:
            named.setdefault(name, index)
    return Binding(entries, inputs, named, matches, unplaced)
