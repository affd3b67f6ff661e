"""The base of every settings class."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self, dataclass_transform

import pydantic
import pydantic.dataclasses
from pydantic.fields import FieldInfo

from compilespec.core.declare import dynamic
from compilespec.core.declare.fields import is_constant, setting
from compilespec.core.declare.forms import CONFIG, REQUIRED, Field, Form, Section
from compilespec.core.declare.types import Describer, without_discriminator
from compilespec.core.diagnostics import Diagnostic, SpecError, raise_or_warn, warning
from compilespec.core.frozen_map import FrozenMap
from compilespec.core.keypath import KeyPath, entries, parse_path, value_at
from compilespec.core.load import building
from compilespec.core.load.document import Document
from compilespec.core.load.migration import check_declaration
from compilespec.core.load.origins import Origin, Source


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

    _fields: ClassVar[Mapping[Any, Field]] = {}
    _hashed: ClassVar[Mapping[Any, Field]] = {}
    _source = Source(())

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        try:
            _make_dataclass(cls)
        except NameError as fault:
            raise TypeError(f"{cls.__name__} uses {fault.name}, which must be defined before it") from None
        except TypeError as fault:
            raise TypeError(f"{cls.__name__}: {fault}") from fault.__cause__
        check_declaration(cls)

    @classmethod
    def from_dynamic(cls, data: Any) -> Self:
        """Settings from any mapping of this or an older version. Checks types and ranges, not rules."""
        settings, diagnostics = building.build_from_data(cls, data)
        raise_or_warn(diagnostics)
        return typing.cast(Self, settings)

    def to_dynamic(self) -> dict[str, Any]:
        """Every setting, as plain data. Secrets are masked."""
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
        return {field.attribute: getattr(self, field.attribute) for field in self._hashed.values()}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """A pickle may be older than some of the fields."""
        for field in self._hashed.values():
            if field.attribute not in state and field.default is not REQUIRED:
                vars(self)[field.attribute] = copy.deepcopy(field.default)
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
    names = {**getattr(sys.modules.get(cls.__module__), "__dict__", {}), **_caller_names(), cls.__name__: cls}
    annotations = inspect.get_annotations(cls, locals=names, eval_str=True)
    declared = {
        name: each for name, each in annotations.items() if ClassVar not in (each, typing.get_origin(each))
    }
    forms = {}
    for name, annotation in declared.items():
        if name == "extends" or hasattr(Settings, name):
            raise TypeError(
                f"a field cannot be called {name!r}: assign it without an annotation "
                "if it is the class attribute of that name, and rename it otherwise"
            )
        tag, default = None, vars(cls).get(name)
        if not isinstance(default, Hashable):
            setattr(cls, name, setting(default))
        elif isinstance(default, FieldInfo):
            tag, (default,) = without_discriminator((default,))
            setattr(cls, name, default)
        forms[name] = Describer(names, tag=tag).form(annotation)
    inherited = {field.attribute: field for base in cls.__mro__[:0:-1] for field in _own_fields(base)}
    if unannotated := (vars(cls).keys() & inherited.keys()) - declared.keys():
        raise TypeError(f"{min(unannotated)} needs an annotation to change the field's default")

    cls._form = Form("section", cls, section=cls)
    cls.__annotations__ = {name: form.annotation for name, form in forms.items()}
    pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=CONFIG)
    fields = {}
    for field in dataclasses.fields(cls):
        name, info = field.name, cls.__pydantic_fields__[field.name]
        if name in forms:
            described = _describe(field, info, forms[name], Describer(names, exact=True), declared[name])
        else:  # It comes from a base, which may be a plain dataclass.
            described = inherited.get(name) or _describe(field, info, Form("scalar", info.annotation))
        fields[_key(name, info)] = described
    cls._hashed = fields
    cls._fields = {key: each for key, each in fields.items() if cls.__dataclass_fields__[each.attribute].init}
    for variants in (part.variants for form in forms.values() for part in form.parts() if part.variants):
        variants.tag  # noqa: B018  Refuses a union that could not be saved.
    cls.__init__ = _raising_spec_errors(cls, cls.__init__)


def _own_fields(base: type) -> Iterable[Field]:
    fields: Mapping[str, Field] = vars(base).get("_hashed", {}) if issubclass(base, Settings) else {}
    return fields.values()


def _key(name: str, info: FieldInfo) -> str:
    aliases = getattr(info.validation_alias, "choices", [info.validation_alias])
    return next((alias for alias in aliases if isinstance(alias, str)), name)


def _caller_names() -> dict[str, Any]:
    """What a quoted annotation can refer to, where the class is being defined."""
    frame = sys._getframe(1)
    while frame.f_back and (frame.f_globals is globals() or frame.f_code.co_name == "__init_subclass__"):
        frame = frame.f_back
    return dict(frame.f_locals)


def _describe(
    field: dataclasses.Field[Any],
    info: FieldInfo,
    form: Form,
    exact: Describer | None = None,
    declared: Any = Any,
) -> Field:
    return Field(
        attribute=field.name,
        form=form,
        exact=exact.form(declared) if exact and form.is_or_lists("lax") else None,
        default=REQUIRED if info.is_required() else info.get_default(call_default_factory=True),
        varies=not is_constant(info.default_factory),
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

            raise SpecError(explain(failure, cls._form, values, Source(()))) from None
        raise_or_warn([*building.lenient_readings(cls, values, Source(())), *_lost_entries(self, values)])

    return __init__


def _lost_entries(settings: Settings, given: Mapping[str, Any]) -> Iterator[Diagnostic]:
    def lost(before: Any, after: Any, path: KeyPath) -> Iterator[Diagnostic]:
        if (
            isinstance(before, dict | list | tuple)
            and before is not after
            and not isinstance(after, Settings)
        ):
            for step, entry in entries(before):
                if entry is None and isinstance(after, FrozenMap) and step not in after:
                    message = "this entry is left out, as a map cannot hold None: in a file, null removes one"
                    yield warning("no-effect", message, (*path, dynamic.key_text(step)))
                else:
                    yield from lost(entry, value_at(after, (step,)), (*path, step))

    for key, value in given.items():
        if key in settings._fields:
            yield from lost(value, getattr(settings, settings._fields[key].attribute), (key,))
