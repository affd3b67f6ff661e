"""The base of every settings class."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self, dataclass_transform

import pydantic
import pydantic.dataclasses

from compilespec.core.declare import dynamic
from compilespec.core.declare.fields import REQUIRED, Field, Section, setting
from compilespec.core.declare.types import nesting_of, strict
from compilespec.core.diagnostics import Diagnostic, SpecError, raise_or_warn
from compilespec.core.keypath import KeyPath, parse_path
from compilespec.core.load import building
from compilespec.core.load.migration import Document, check_declaration
from compilespec.core.load.origins import Origin, Source

_CONFIG = pydantic.ConfigDict(
    extra="forbid", allow_inf_nan=False, validate_default=True, hide_input_in_errors=True
)


# `setting` is no field specifier: checkers would see a default only where it is passed by keyword.
@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings(Section):
    """Subclass this, and annotate fields. The subclass becomes a frozen, keyword-only pydantic dataclass."""

    bc_version: ClassVar[int | None] = None
    """The format's current version, from 1. A section of a larger format has none."""
    migrations: ClassVar[Mapping[int, Callable[[Document], Document]]] = {}
    """For each older version, the pure function that gives the next."""
    deprecated: ClassVar[Mapping[str, str]] = {}
    """Keys that still work, with a warning, and the path of the setting that replaces each."""
    known_as: ClassVar[Mapping[str, str]] = {}
    """Other tools' keys, and the path to suggest for each."""
    shorthand: ClassVar[str | None] = None
    """The field that plain text sets, when it stands in place of this section's mapping."""

    _fields: ClassVar[Mapping[str, Field]] = {}
    _source = Source(())

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _make_dataclass(cls)
        check_declaration(cls)

    @classmethod
    def from_dynamic(cls, data: Any) -> Self:
        """Settings from plain data of this or an older version. Checks types and ranges, not rules."""
        settings, diagnostics = building.build_from_data(cls, data)
        raise_or_warn(diagnostics)
        return typing.cast(Self, settings)

    def to_dynamic(self) -> dict[str, Any]:
        """Every setting, as plain data."""
        return dynamic.every_setting(self)

    def fingerprint(self) -> str:
        """A digest of the meaning, the same in every process."""
        return dynamic.fingerprint(self)

    def origin_of(self, path: str | KeyPath) -> Origin | None:
        """Where the value at `path` was written. None for a default."""
        return self._source.origin(parse_path(path))

    @classmethod
    def json_schema(cls) -> dict[str, Any]:
        """The JSON Schema (draft 2020-12) of a file of the current version."""
        from compilespec.core.declare.schema import schema_of

        return schema_of(cls)

    def check(self) -> Iterable[Diagnostic]:
        """Override this to add rules across settings. Paths are relative to this object."""
        return ()

    def inherited(self) -> Mapping[KeyPath, KeyPath]:
        """Override this to tell `show` and `diff` which paths take their value from another path."""
        return {}

    @classmethod
    def version_of(cls, data: Mapping[str, Any]) -> Any:
        """Override this when an old format keeps its version elsewhere."""
        return data.get("bc_version", 1)

    @classmethod
    def _decode(cls, data: Any) -> tuple[Self | None, list[Diagnostic]]:
        """Read a class of `bc_version` 0, which marks another tool's wire format."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """A pickle may be older than some of the fields."""
        for name, field in self._fields.items():
            if name not in state and field.default is not REQUIRED:
                vars(self)[name] = copy.deepcopy(field.default)
        vars(self).update(state)


def locate(settings: Settings, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """The diagnostics, each with the file, line and column that `settings` got its value from."""
    return settings._source.locate(diagnostics)


@contextlib.contextmanager
def located(settings: Settings) -> Iterator[None]:
    """Gives each fault that is raised the file and line of the setting that it is about, if there is one."""
    try:
        yield
    except SpecError as refusal:
        placed = [locate(settings, [each])[0] if each.path else each for each in refusal.diagnostics]
        raise SpecError(placed) from refusal.__cause__


def _make_dataclass(cls: Any) -> None:
    try:
        annotations = inspect.get_annotations(cls, locals=_caller_names(), eval_str=True)
        declared = {
            name: each
            for name, each in annotations.items()
            if ClassVar not in (each, typing.get_origin(each))
        }
        for annotation in declared.values():
            nesting_of(annotation)  # Refuses what could not be saved.
    except NameError as fault:
        raise TypeError(f"{cls.__name__} uses {fault.name}, which must be defined before it") from None
    except TypeError as fault:
        raise TypeError(f"{cls.__name__}: {fault}") from None
    for name in declared:
        if name == "extends" or hasattr(Settings, name):
            raise TypeError(
                f"{cls.__name__} cannot have a field called {name!r}: assign it without an annotation "
                "if it is the class attribute of that name, and rename it otherwise"
            )
        if isinstance(vars(cls).get(name), dict | list | set):
            setattr(cls, name, setting(vars(cls)[name]))
    unannotated = (vars(cls).keys() & cls._fields.keys()) - declared.keys()
    if unannotated:
        raise TypeError(
            f"{cls.__name__}.{min(unannotated)} needs an annotation to change the field's default"
        )

    cls.__annotations__ = {name: strict(annotation) for name, annotation in declared.items()}
    pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=_CONFIG)
    cls._fields = {field.name: _describe(cls, field) for field in dataclasses.fields(cls)}
    cls.__init__ = _raising_spec_errors(cls, cls.__init__)


def _caller_names() -> dict[str, Any]:
    """What a quoted annotation can refer to, where the class is being defined."""
    frame = sys._getframe(1)
    while frame.f_back and (frame.f_globals is globals() or frame.f_code.co_name == "__init_subclass__"):
        frame = frame.f_back
    return dict(frame.f_locals)


def _describe(cls: Any, field: dataclasses.Field[Any]) -> Field:
    info = cls.__pydantic_fields__[field.name]
    return Field(
        nesting=nesting_of(info.annotation),
        default=REQUIRED if info.is_required() else info.get_default(call_default_factory=True),
        in_fingerprint=field.metadata.get("fingerprint", True),
        ordered=field.metadata.get("ordered", True),
    )


def _raising_spec_errors(cls: type[Settings], initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def __init__(self: Settings, **values: Any) -> None:
        try:
            initialise(self, **values)
        except pydantic.ValidationError as failure:
            from compilespec.core.load.type_faults import explain

            raise SpecError(explain(failure, cls, values, Source(()))) from None

    return __init__
