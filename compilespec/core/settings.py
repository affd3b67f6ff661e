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

import pydantic.dataclasses
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationUnexpectedValue, core_schema

from compilespec.core.declare import dynamic
from compilespec.core.declare.classes import pydantic_field
from compilespec.core.declare.fields import setting
from compilespec.core.declare.forms import CONFIG, IS_DESCRIBING, REQUIRED, Field, Form, Section, describing
from compilespec.core.declare.types import Describer, section_of
from compilespec.core.declare.unions import without_discriminator
from compilespec.core.diagnostics import Diagnostic, SpecError, placed, raise_or_warn, warning
from compilespec.core.frozen_map import FrozenMap
from compilespec.core.keypath import KeyPath, entries, parse_path, value_at
from compilespec.core.load import building
from compilespec.core.load.checking.validation import IS_PREPARED, validated
from compilespec.core.load.migrating.document import Document
from compilespec.core.load.migrating.migration import check_declaration
from compilespec.core.load.origins import Origin, Source
from compilespec.core.load.provenance import source_of

_NO_SOURCE = Source(())


# `setting` is no field specifier: checkers would see a default only where it is passed by keyword.
@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """Subclass this, and annotate fields. The subclass becomes a frozen, keyword-only pydantic dataclass."""

    bc_version: ClassVar[int | None] = None
    """The format's current version, from 1. A section of a larger format has none."""
    migrations: ClassVar[Mapping[int, Callable[[Document], Document]]] = {}
    """For each older version, the pure function that gives the next."""
    deprecated: ClassVar[Mapping[str, str]] = {}
    """Keys that still work, with a warning, and the path of the setting that replaces each."""
    known_as: ClassVar[Mapping[str, str]] = {}
    """Other tools' keys, and the path to suggest for each."""
    brief_help: ClassVar[bool] = False
    """Whether `--help` lists only this section's own flag. Those of its settings work all the same."""
    shorthand: ClassVar[str | None] = None
    """The field that plain text sets, when it stands in place of this section's mapping."""

    _section: ClassVar[Section]
    _source = _NO_SOURCE

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        try:
            _make_dataclass(cls)
        except NameError as fault:
            raise TypeError(f"{cls.__name__} uses {fault.name}, which must be defined before it") from None
        except TypeError as fault:
            raise TypeError(f"{cls.__name__}: {fault}") from fault.__cause__
        check_declaration(cls._section)

    @classmethod
    def from_dynamic(cls, data: Any) -> Self:
        """Settings from any mapping of this or an older version. Checks types and ranges, not rules."""
        settings, diagnostics = building.build_from_data(cls._section, data)
        raise_or_warn(diagnostics)
        return typing.cast(Self, settings)

    def to_dynamic(self) -> dict[str, Any]:
        """Every setting, as plain data. Secrets are masked."""
        return dynamic.masked_settings(self)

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

        return schema_of(cls._section)

    def check(self) -> Iterable[Diagnostic]:
        """Override this to add rules across settings. Paths are relative to this object."""
        return ()

    def inherited(self) -> Mapping[KeyPath, KeyPath]:
        """Override this to tell `show` and `diff` which paths take their value from another path."""
        return {}

    @classmethod
    def typed_maps(cls, data: Mapping[str, Any] | None) -> Mapping[KeyPath, type]:
        """Override this where other values choose the settings class of a map. With no data, list any."""
        return {}

    @classmethod
    def version_of(cls, data: Mapping[str, Any]) -> Any:
        """Override this when an old format keeps its version elsewhere."""
        return data.get("bc_version", 1)

    @classmethod
    def _decode(cls, data: Any) -> tuple[Self | None, list[Diagnostic]]:
        """Read a class of `bc_version` 0, which marks another tool's wire format."""
        raise NotImplementedError

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """In a user's pydantic class, settings are read by `from_dynamic` and written as by `to_dynamic`."""
        if IS_DESCRIBING.get() or not vars(cls).get("__pydantic_complete__"):
            return handler(source)
        # Asking `handler` would register the plain schema, which the class's next use would then get.
        fields = vars(cls)["__pydantic_core_schema__"]
        return core_schema.no_info_plain_validator_function(
            functools.partial(_from_pydantic, cls),
            serialization=core_schema.plain_serializer_function_ser_schema(_for_pydantic, info_arg=True),
            metadata={"pydantic_js_functions": [lambda _, to_json_schema: to_json_schema(fields)]},
        )

    def __getstate__(self) -> dict[str, Any]:
        return {
            field.attribute: getattr(self, field.attribute) for field in self._section.all_fields.values()
        }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """A pickle may be older than some of the fields."""
        for field in self._section.all_fields.values():
            if field.attribute not in state and field.default is not REQUIRED:
                default = copy.deepcopy(field.default)
                is_map = field.form.kind == "map"  # which the constructor would have frozen
                vars(self)[field.attribute] = (
                    field.form.adapter.validate_python([default])[0] if is_map else default
                )
        vars(self).update(state)


def _from_pydantic(cls: type[Settings], data: Any) -> Any:
    if isinstance(data, str) and cls.shorthand:
        data = {cls.shorthand: data}
    if not isinstance(data, Mapping) or (
        IS_PREPARED.get() and "bc_version" not in data and cls.bc_version != 0
    ):
        return vars(cls)["__pydantic_validator__"].validate_python(data)
    return cls.from_dynamic(data)


def _for_pydantic(settings: Any, info: Any) -> Any:
    """As pydantic has it, a secret is masked only in JSON."""
    if not isinstance(settings, Settings):  # A union asks each of its members.
        raise PydanticSerializationUnexpectedValue("expected settings")
    return (
        settings.to_dynamic()
        if info.mode_is_json() or settings.bc_version == 0
        else dynamic.every_setting(settings)
    )


def json_schema(cls: type) -> dict[str, Any]:
    """The JSON Schema (draft 2020-12) of a file for any settings class, at its current version."""
    from compilespec.core.declare.schema import schema_of

    return cls.json_schema() if issubclass(cls, Settings) else schema_of(section_of(cls))


def locate(settings: Any, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """The diagnostics, each with the file, line and column that `settings` got its value from."""
    return source_of(settings).locate(diagnostics)


@contextlib.contextmanager
def located(settings: Settings) -> Iterator[None]:
    """Gives each fault that is raised the file and line of the setting that it is about, if there is one."""
    try:
        yield
    except SpecError as refusal:
        raise placed(refusal, functools.partial(locate, settings)) from refusal.__cause__


def _make_dataclass(cls: Any) -> None:
    names = {**getattr(sys.modules.get(cls.__module__), "__dict__", {}), **_caller_names(), cls.__name__: cls}
    annotations = inspect.get_annotations(cls, locals=names, eval_str=True)
    declared = {
        name: each for name, each in annotations.items() if ClassVar not in (each, typing.get_origin(each))
    }
    forms: dict[str, Form] = {}
    section = cls._section = Section(cls, "settings", False, lambda section: _fields(section, forms))
    section.derives = hasattr(cls, "__post_init__") and cls.bc_version != 0
    section.has_typed_maps = any("typed_maps" in vars(base) for base in cls.__mro__ if base is not Settings)
    section.has_rules = cls.check is not Settings.check
    for name, annotation in declared.items():
        if name == "extends" or hasattr(Settings, name) or name == "_section":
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
        forms[name] = Describer(section, names, tag=tag if isinstance(tag, str) else None).form(annotation)
    inherited = {field.attribute: field for base in cls.__mro__[:0:-1] for field in _own_fields(base)}
    if unannotated := (vars(cls).keys() & inherited.keys()) - declared.keys():
        raise TypeError(f"{min(unannotated)} needs an annotation to change the field's default")

    cls.__annotations__ = {name: form.annotation for name, form in forms.items()}
    describing(pydantic.dataclasses.dataclass, cls, frozen=True, kw_only=True, config=CONFIG)
    for variants in (part.variants for form in forms.values() for part in form.parts() if part.variants):
        if variants.tag is None and all(each.is_own for each in variants.sections):  # It could not be saved.
            members = " | ".join(each.cls.__name__ for each in variants.sections)
            raise TypeError(f"the members of {members} need a Literal field whose values tell them apart")
    cls.__init__ = _raising_spec_errors(section, cls.__init__)


def _fields(section: Section, forms: Mapping[str, Form]) -> list[Field]:
    cls = section.cls
    inherited = {field.attribute: field.form for base in cls.__mro__[:0:-1] for field in _own_fields(base)}

    def of_plain_base(name: str) -> Form:
        form = Describer(section, {}, is_frozen=False).form(cls.__pydantic_fields__[name].annotation)
        return dataclasses.replace(form, marks=form.marks | {"lax"})

    names = (field.name for field in dataclasses.fields(cls))
    return [
        pydantic_field(section, name, forms.get(name) or inherited.get(name) or of_plain_base(name))
        for name in names
    ]


def _own_fields(base: type) -> Iterable[Field]:
    section: Section | None = vars(base).get("_section")
    return section.all_fields.values() if section else ()


def _caller_names() -> dict[str, Any]:
    """What a quoted annotation can refer to, where the class is being defined."""
    frame = sys._getframe(1)
    while frame.f_back and (frame.f_globals is globals() or frame.f_code.co_name == "__init_subclass__"):
        frame = frame.f_back
    return dict(frame.f_locals)


def _raising_spec_errors(section: Section, initialise: Callable[..., Any]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def __init__(self: Settings, **values: Any) -> None:
        found = validated(section.form, values, _NO_SOURCE, lambda data: initialise(self, **data) or self)
        raise_or_warn([*found.diagnostics, *(_lost_entries(self, values) if found.value is self else ())])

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
        if key in settings._section.fields:
            yield from lost(value, getattr(settings, settings._section.fields[key].attribute), (key,))
