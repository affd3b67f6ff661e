"""Finds the YAML and JSON files, and the builds, in a folder."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from compilespec.core.diagnostics import Diagnostic, SpecError, error
from compilespec.core.files import StrPath, has_spec_suffix
from compilespec.spec.file_names import MANIFEST, is_build

MAX_FILES, MAX_ENTRIES = 10_000, 200_000
_HEAD = 2**16


@dataclasses.dataclass
class Listing:
    files: list[str] = dataclasses.field(default_factory=list)
    builds: list[str] = dataclasses.field(default_factory=list)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)  # why, by name
    faults: list[Diagnostic] = dataclasses.field(default_factory=list)


def is_repository(path: StrPath) -> bool:
    """Whether this is a folder to search for specs. A build is a folder too, but is checked as one spec."""
    return path != "-" and os.path.isdir(path) and not _holds_build(Path(path))  # noqa: PTH112


def walk(root: str) -> Listing:
    """Lists a folder. No file is parsed, so one that is over the limits is refused at once."""
    listing, room = Listing(), MAX_ENTRIES
    seen = set(Path(os.path.realpath(root)).parents)  # A link to one of these is a loop.
    pending = deque([Path(root)])
    while pending:
        folder = pending.popleft()
        if (real := Path(os.path.realpath(folder))) in seen:
            listing.skipped[str(folder)] = "a link to a folder that was reached already"
            continue
        seen.add(real)
        if _holds_build(folder):
            listing.builds.append(str(folder))
            continue
        try:
            with os.scandir(folder) as scan:
                entries = sorted(itertools.islice(scan, room + 1), key=lambda entry: entry.name)
        except OSError as fault:
            message = f"cannot read this folder: {fault.strerror or fault}"
            listing.faults.append(error("cannot-read", message, file=str(folder)))
            continue
        room -= len(entries)
        for entry in entries:
            is_folder = _is_folder(entry)
            if not is_folder and not has_spec_suffix(entry.name):
                continue
            path = folder / entry.name
            if why := _reason_to_skip(path, is_folder):
                listing.skipped[str(path)] = why
            elif is_folder:  # Links come last, so that a folder goes by its own name.
                (pending.append if entry.is_symlink() else pending.appendleft)(path)
            else:
                listing.files.append(str(path))
        if room < 0 or len(listing.files) > MAX_FILES:
            what = f"{MAX_ENTRIES:,} entries" if room < 0 else f"{MAX_FILES:,} YAML and JSON files"
            hint = "name the folders that hold the specs"
            raise SpecError(error("over-limit", f"this folder has over {what}", hint=hint, file=root))
    return listing


def working_tree() -> Listing:
    """Lists the working folder. git is asked first, as it leaves out what is ignored, such as a data set."""
    if names := _ask_git("ls-files", "-z", "--cached", "--others", "--exclude-standard"):
        return listing_of(filter(os.path.isfile, filter(has_spec_suffix, names)))
    return walk(".")


def deleted_files() -> list[str]:
    """Lists the files that the next commit deletes or renames, or else the commits that pre-commit checks."""
    refs = [os.environ.get(f"PRE_COMMIT_{end}_REF", "") for end in ("FROM", "TO")]
    since = "...".join(refs) if all(refs) else "HEAD"
    options = ("-z", "--name-only", "--relative", "--no-renames", "--diff-filter=D")
    return _ask_git("diff", *options, "--end-of-options", since, "--")


def _ask_git(*arguments: str) -> list[str]:
    """Returns the names that git prints, and none where there is no git or no repository."""
    import subprocess

    try:
        result = subprocess.run(["git", *arguments], capture_output=True, check=False)
    except OSError:
        return []
    return [] if result.returncode else os.fsdecode(result.stdout).split("\0")[:-1]


def listing_of(names: Iterable[str]) -> Listing:
    """Sorts names into files and builds. A file inside a build stands for that build."""
    listing, holds_build = Listing(), functools.cache(_holds_build)
    for path in map(Path, names):
        build = next(filter(holds_build, (path, *path.parents)), None)
        (listing.files if build is None else listing.builds).append(str(build or path))
    return listing


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # as for a link to itself
        return False


def _reason_to_skip(path: Path, is_folder: bool) -> str | None:
    if path.name.startswith("."):
        return "hidden"
    if is_folder:
        is_installed = path.name == "node_modules" or os.path.isfile(path / "pyvenv.cfg")  # noqa: PTH113
        return "installed packages" if is_installed else None
    # A pipe would never end. A broken link is left for its reader to report.
    return "not a regular file" if os.path.exists(path) and not os.path.isfile(path) else None  # noqa: PTH110, PTH113


def _holds_build(folder: Path) -> bool:
    """Whether this is a build, even a damaged one, and not specs beside some `parts` or manifest."""
    if not is_build(folder):
        return False
    from compilespec.runtime.builds.manifest import FORMAT, SPEC

    return FORMAT.encode() in _head(folder / MANIFEST) or bool(
        re.search(rb"(?m)^model: \.\s*$", _head(folder / SPEC))
    )


def _head(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as stream:
                return stream.read(_HEAD)
    return b""
