"""Bringing an older document up to date, at every level that has a version."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from compilespec.core import limits
from compilespec.core.declare.forms import Form, Section, fields_holding
from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, under, warning
from compilespec.core.keypath import GONE, KeyPath, edited, entries, format_path, parse_path, value_at
from compilespec.core.load.checking.validation import read_as_number
from compilespec.core.load.migrating.document import Document, Note, is_free, misdirected, null_above
from compilespec.core.load.migrating.respelling import own_path, respellings, respelt, typed_path
from compilespec.core.text.parsed import BLANK


def migrated(section: Section, data: dict[str, Any], may_respell: bool = True) -> Document:
    """Migrates the data to the current version and the declared keys. Faults carry the paths as written.

    A migration sees the keys as they are typed, as a former key may have had hyphens. If that leaves keys
    that are spelt another way, they are put right in the data, and it runs again.
    """
    check_declaration(section)
    typed, guess = Document(data), limits.MAX_DEPTH * section.form.holds("migrates")
    while True:
        try:
            document = _migrated(section, typed.data)
        except SpecError as refused:
            if not (keys := dict(respellings(section.form, typed.data, min(guess, 1)))):
                raise SpecError(map(typed._as_written, refused.diagnostics)) from refused.__cause__
        else:
            found = respellings(section.form, document.data, guess) if may_respell else ()
            origins = ((document._origin(path), path, key) for path, key in found)
            if not (keys := {old: key for old, path, key in origins if old and old[-1] == path[-1]}):
                break
        typed = respelt(typed, keys)
    warnings = (*typed._warnings, *map(typed._as_written, document._warnings))
    return Document(document.data, typed._history + document._history, warnings, document._notes)


def _migrated(section: Section, data: dict[str, Any]) -> Document:
    document = _stepped(section, data)
    if nulls := _nulls_for_old_defaults(section.form, document):
        # Without them, the old defaults go through the later steps as any value does.
        notes = [
            *(note for note in document._notes if note.kind == "cleared"),
            *(Note("cleared", n) for n in nulls),
        ]
        written = filter(None, map(document._origin, nulls))
        document = _stepped(section, edited(data, dict.fromkeys(written, GONE)))._step(None, {}, (), notes)
    if document._notes:
        document = _settled(section.form, document)
    if fields_holding(section, "outdated"):
        document = _apply(functools.partial(_with_children_migrated, section.form), document)
    return document


def _stepped(section: Section, data: dict[str, Any]) -> Document:
    root = section.form
    document = Document(data)
    if root.holds("aliased"):
        document = Document(
            data, _spelt=lambda data, path: typed_path(root, data, own_path(root, data, path))
        )
    if section.bc_version is not None:
        version = _readable_version(section, data)
        document = document._step({key: value for key, value in data.items() if key != "bc_version"}, {})
        if isinstance(text := data.get("bc_version"), str):
            document = document._step(None, {}, [read_as_number(("bc_version",), quoted(text))])
        for step in range(version, section.bc_version):
            document = _apply(section.migrations[step], document)
    for old, new in section.deprecated.items():
        if old in document.data:
            document = document.replace(document.data, {}, [deprecation((old,), new)])
            document = _apply(functools.partial(_move, old=old, new=new), document)
    return document


def _nulls_for_old_defaults(root: Form, document: Document) -> set[KeyPath]:
    nulls = filter(None, (null_above(document.data, path) for path in document._noted("fallback")))
    return {null for null in nulls if not ((form := root.along(null, document.data)[-1]) and form.nullable)}


def deprecation(path: KeyPath, replacement: str) -> Diagnostic:
    new = format_path(path[:-1] + parse_path(replacement))
    return warning("deprecated-key", f"this key is deprecated: write {new} instead", path)


@functools.cache
def check_declaration(section: Section) -> None:
    """Checks a class's version, migrations and deprecated keys, before any old file depends on them."""
    name, version, steps = section.cls.__name__, section.bc_version, set(section.migrations)
    if steps and version is None:
        raise TypeError(
            f"{name} has migrations, so it needs a class attribute such as `bc_version: ClassVar = 2`"
        )
    if version is not None and (
        type(version) is not int or version < (0 if _has_own_decoder(section) else 1)
    ):
        raise TypeError(f"{name}.bc_version must be an integer from 1")
    needed = set(range(min([1, *steps]), version or 0))
    if needed - steps:
        gap = min(needed - steps)
        raise TypeError(
            f"{name}.migrations has no step from bc_version {gap} to {gap + 1}: "
            f"it is a class attribute that maps each older version to a function, as in {{{gap}: migrate}}"
        )
    if steps - needed:
        raise TypeError(f"{name} migrates from {max(steps)}, but its bc_version is {version}")
    for old, new in section.deprecated.items():
        if old in section.fields or section.form.along(parse_path(new), None)[-1] is None:
            raise TypeError(f"{name}.deprecated must map a former key to a setting, not {old} to {new}")


def _has_own_decoder(section: Section) -> bool:
    return sum("_decode" in vars(base) for base in section.cls.__mro__) > 1


def _readable_version(section: Section, data: dict[str, Any]) -> int:
    version, current = section.version_of(data), section.bc_version or 0
    oldest = min(section.migrations, default=current)
    hint = None
    if type(version) is not int:
        message = f"expected an integer, got {'nothing' if version is BLANK else quoted(version)}"
        hint = f"the current version is written `bc_version: {current}`"
    elif version > current:
        message = f"this is bc_version {quoted(version)}, and the newest that this program reads is {current}"
        hint = "upgrade the program"
    elif version < oldest:
        message = f"there is no bc_version {quoted(version)}; this program reads {oldest} to {current}"
    else:
        return version
    raise SpecError(error("unsupported-version", message, ("bc_version",), hint=hint))


def _apply(step: Callable[[Document], Document], document: Document) -> Document:
    name = getattr(step, "__name__", step)
    try:
        result = step(document)
    except SpecError as refused:
        raise SpecError(map(document._as_written, refused.diagnostics)) from None
    except Exception as fault:  # A migration's author need not foresee every ill-typed file.
        message = f"the migration {name} failed: {fault!r}"
        raise SpecError(error("cannot-migrate", message)) from fault
    if not isinstance(result, Document):
        raise TypeError(f"the migration {name} must return a Document, not {type(result).__name__}")
    return result


def _move(document: Document, old: str, new: str) -> Document:
    return document.move(format_path((old,)), new)


def _settled(root: Form, document: Document) -> Document:
    """Resolves the notes that depend on the current class alone, and not on other layers."""
    changes: dict[KeyPath, Any] = {}
    fallbacks: dict[KeyPath, Any] = {}
    notes, warnings = [], []
    given = {note.path for note in document._notes if value_at(document.data, note.path, GONE) is not GONE}
    for note in document._notes:
        path, forms = note.path, root.along(note.path, document.data)
        value, form, parent = value_at(document.data, path, BLANK), forms[-1], forms[max(len(path) - 1, 0)]
        lists = (n for n, step in enumerate(path) if isinstance(step, str) and _is_list(forms[n]))
        if note.kind in ("supplied", "fallback") and (depth := next(lists, None)):
            changes.update({path[:depth]: GONE} if note.kind == "supplied" else {})
            warnings.append(misdirected(path, depth))
        elif note.kind == "vacated":
            if value in (None, {}) and form is None and path in given:
                changes[path] = GONE
            elif form and parent and is_free(document.data, path) and _empty_is_not_absent(form, parent):
                changes[path] = {}
        elif note.kind == "fallback":
            fallbacks.setdefault(path, note.value)  # It has moved out of a section that was reset.
        else:
            notes.append(note)
    data = edited(document.data, changes)
    document = dataclasses.replace(document, _notes=())._step(data, {}, warnings, notes)
    return document._supplied({path: value for path, value in fallbacks.items() if is_free(data, path)})


def _empty_is_not_absent(form: Form, parent: Form) -> bool:
    return form.kind == "map" or (form.kind == "section" and (form.nullable or parent.kind == "map"))


def _is_list(form: Form | None) -> bool:
    return form is not None and form.kind == "list" and not form.members


def _with_children_migrated(root: Form, document: Document) -> Document:
    children: dict[KeyPath, Document] = {}
    faults: list[Diagnostic] = []
    pending: list[tuple[KeyPath, Form, Any]] = [((), root, document.data)]
    for parent, holder, container in pending:
        for step, value in entries(container):
            form, path = holder.child(step), (*parent, step)
            if form is None or not form.holds("outdated") or value is BLANK:
                continue
            form = form.of(value, holder.default_at(step, None))
            if value_at(value, ("extends",)) and len(value) == 1 and not form.field("extends"):
                continue  # It is what its base is, whichever version that has.
            if form.section is None or not isinstance(value, dict):
                pending.append((path, form, value))
                continue
            try:
                check_declaration(form.section)
                children[path] = _migrated(form.section, value)
            except SpecError as refused:
                faults += (under(path, fault) for fault in refused.diagnostics)
    if faults:
        raise SpecError(faults)
    return with_children(document, children)


def with_children(document: Document, children: Mapping[KeyPath, Document]) -> Document:
    """Puts each migrated part at its path in the document, with its history, warnings and notes."""
    history: list[dict[KeyPath, KeyPath | None]] = []
    warnings: list[Diagnostic] = []
    notes: list[Note] = []
    for path, child in children.items():
        warnings += (under(path, each) for each in child._warnings)
        notes += (note._replace(path=path + note.path) for note in child._notes)
        # Siblings share no path, so their steps can share the entries of the history.
        history.extend({} for _ in range(len(child._history) - len(history)))
        for shared, moves in zip(history, child._history, strict=False):
            shared.update({path + new: None if old is None else path + old for new, old in moves.items()})
    data = edited(document.data, {path: child.data for path, child in children.items()})
    result = document._step(data, {}, warnings)
    for moves in history:
        result = result._step(None, moves)
    return result._step(None, {}, (), notes)
