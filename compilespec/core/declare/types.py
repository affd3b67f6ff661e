"""From a field's annotation to its form: no coercion, but the spellings that people type.

pydantic's own strict mode will not do, as it also refuses a list for a tuple and a dict for a section.
"""

import collections
import dataclasses
import datetime
import enum
import functools
import os
import sys
import types
import typing
from collections import abc
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Discriminator, PlainValidator, Strict, WrapValidator
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import ReadOnly, TypedDict, is_typeddict

from compilespec.core.declare import spellings
from compilespec.core.declare.classes import (
    Unresolved,
    adopted_fields,
    is_root_model,
    kind_of,
    names_for,
    with_metadata,
)
from compilespec.core.declare.forms import ANY, UNFROZEN, Form, Mark, Section, describing
from compilespec.core.declare.objects import object_form
from compilespec.core.declare.unions import either, section_form, variants_form, without_discriminator
from compilespec.core.frozen_map import FrozenList, FrozenMap, freeze
from compilespec.core.keypath import KeyPath

# Each abstract container, and what holds its values.
_LISTS: dict[Any, Any] = {
    **{each: each for each in (tuple, list, set, frozenset, collections.deque)},
    **{abc.Sequence: list, abc.Collection: list, abc.MutableSequence: list},
    **{abc.Set: frozenset, abc.MutableSet: set},
}
_MAPS: dict[Any, Any] = {
    **dict.fromkeys((dict, abc.Mapping, abc.MutableMapping, collections.Counter), dict),
    **{each: each for each in (collections.OrderedDict, collections.defaultdict)},
}
_PLAIN_CONTAINERS = (tuple, list, set, frozenset, dict, abc.Mapping, abc.Collection)
_NOT_IN_SCHEMA: Any = SkipJsonSchema()  # type: ignore[type-arg]
_VALIDATORS = (BeforeValidator, AfterValidator, WrapValidator)
_READERS = (BeforeValidator, PlainValidator, WrapValidator)
_LEFT_TO_THE_CLASS: Any = (*_READERS, AfterValidator, Strict, pydantic.SkipValidation)
_OWN_SCHEMA = "__get_pydantic_core_schema__"
_BOOLEAN: Any = Annotated[bool, Strict(), BeforeValidator(spellings.boolean_word)]


class _ReadAs:
    """Tells the schema, and so the compatibility gate, that text here is not taken as it stands."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {**handler(schema), "x-reads": self.name}


_FROM_ITS_FILE = _ReadAs("relative path")
RelativePath = Annotated[Path, AfterValidator(spellings.absolute), _FROM_ITS_FILE]
"""A path that is relative to the file that gives it. In Python it is an absolute `Path`."""


def section_of(cls: Any, is_lax: bool = False) -> Section:
    """The description of a class. `is_lax` says that a pydantic class holds it, and so checks it."""
    kind = kind_of(cls)
    if kind is None:
        name = getattr(cls, "__name__", repr(cls))
        raise TypeError(f"{name} is not a dataclass, pydantic model or subclass of compilespec.Settings")
    section: Section = cls._section if kind == "settings" else _adopted(cls, is_lax or kind == "pydantic")
    return section


def typed_maps_in(root: Form, data: Any) -> abc.Iterator[tuple[KeyPath, Section]]:
    """Gives the place and the class of each map whose class other values choose."""
    for path, form, value in root.places(data, "typed maps"):
        if form.section and form.section.has_typed_maps and isinstance(value, dict):
            classes = form.section.cls.typed_maps(value)
            yield from ((path + inner, section_of(cls)) for inner, cls in classes.items())


@functools.cache
def _adopted(cls: Any, is_lax: bool) -> Section:
    from compilespec.core.declare.constructing import Constructed

    def describe(annotation: Any, names: abc.Mapping[str, Any]) -> Form:
        return Describer(section, names, is_frozen=False).form(annotation)

    kind = kind_of(cls) or "dataclass"
    section = Section(cls, kind, is_lax, functools.partial(adopted_fields, describe=describe))
    section.form.annotation = Annotated[Any, Constructed(section)]
    return section


@functools.cache
def scalar_form(kind: type, is_finite: bool = False) -> Form:
    """Describes `bool`, `int`, `float` or `str`. A user's class may hold infinity, as a limit often does."""
    if kind is bool:
        return Form("scalar", _BOOLEAN, marks=frozenset({"boolean", "spelt"}))
    if kind is str:
        return Form("text", Annotated[str, Strict()], marks=frozenset({"text"}))
    if kind is int:
        return Form("scalar", Annotated[int, Strict()], marks=frozenset({"number"}))
    infinite = [] if is_finite else [pydantic.AllowInfNan()]
    return Form("scalar", Annotated[float, Strict(), *infinite], marks=frozenset({"number", "float"}))


@dataclasses.dataclass(eq=False, repr=False)
class Describer:
    """Turns the annotations of one class's fields into forms."""

    holder: Section  # whose field this is
    names: abc.Mapping[str, Any]  # what a quoted annotation may refer to
    # `Settings` freezes free-form data and drops a map's nulls, but not inside an alias or a rarer container.
    is_frozen: bool = True
    tag: str | None = None
    aliases: tuple[Any, ...] = ()  # being expanded

    def form(self, annotation: Any) -> Form:
        origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
        if isinstance(annotation, str | typing.ForwardRef):
            return self._quoted(annotation)
        if isinstance(annotation, Unresolved):
            return object_form(None, f"{annotation.__name__}, a name that is not defined at run time")
        if isinstance(annotation, dataclasses.InitVar):
            form = self.form(annotation.type)
            return dataclasses.replace(form, annotation=annotation) if self.holder.is_own else form
        if annotation in (bool, int, float, str):
            return scalar_form(annotation, is_finite=self.holder.is_own)
        if annotation is Any and self.is_frozen:
            return Form("free", Annotated[Any, AfterValidator(freeze)])
        if annotation is Any or annotation is object:
            return self._free
        if origin is Annotated:
            return self._annotated(arguments[0], arguments[1:])
        if origin in (typing.Union, types.UnionType):
            return self._union(arguments)
        if origin is Literal or isinstance(annotation, enum.EnumType):
            return self._choice(annotation)
        if (kind := kind_of(origin)) and (kind != "dataclass" or not hasattr(origin, _OWN_SCHEMA)):
            return section_form(section_of(origin, self.holder.is_lax))
        if origin in (typing.Required, typing.NotRequired, ReadOnly):
            return self.form(arguments[0])
        if origin not in self.aliases and is_root_model(origin):
            return self._root_model(origin)
        if origin not in self.aliases and is_typeddict(origin) and not hasattr(origin, "__pydantic_config__"):
            return self._typed_dict(origin)
        if origin in _LISTS or origin in _MAPS:
            inside = self if origin in _PLAIN_CONTAINERS else dataclasses.replace(self, is_frozen=False)
            return (Describer._list if origin in _LISTS else Describer._map)(inside, origin, arguments)
        if (
            origin is typing.Final
            or isinstance(annotation, typing.NewType)
            or hasattr(origin, "__type_params__")
        ):
            return self._wrapped(annotation, origin, arguments)
        return self._pydantic_type(annotation, origin)

    @property
    def _free(self) -> Form:
        return UNFROZEN if self.holder.is_own else ANY

    def _quoted(self, annotation: Any) -> Form:
        text = getattr(annotation, "__forward_arg__", annotation)
        try:
            found = eval(text, {}, self.names)
        except (NameError, TypeError, AttributeError):
            if self.holder.is_own:  # pydantic looks it up when it is first needed.
                return Form("scalar", annotation)
            found = Unresolved(text, (), {})
        return self.form(found)

    def _wrapped(self, annotation: Any, origin: Any, arguments: tuple[Any, ...]) -> Form:
        """Describes the type inside a `Final`, a `NewType` or an alias."""
        inside = dataclasses.replace(self, is_frozen=False, aliases=(*self.aliases, origin))
        if origin is typing.Final:
            form = inside.form(arguments[0] if arguments else Any)
            return dataclasses.replace(form, marks=form.marks - {"nulls"})
        if isinstance(annotation, typing.NewType):
            return inside.form(annotation.__supertype__)
        if isinstance(origin, type) or not hasattr(origin, "__value__") or origin in self.aliases:
            return self._pydantic_type(annotation, origin)
        module = vars(sys.modules[origin.__module__])
        inside = dataclasses.replace(inside, names=collections.ChainMap(module, self.names))  # type: ignore[arg-type]
        form = inside.form(origin.__value__[arguments] if arguments else origin.__value__)
        is_recursive = any(part.annotation is annotation for part in form.parts())
        return self._pydantic_type(annotation, origin) if is_recursive else form

    def _root_model(self, cls: Any) -> Form:
        """Describes a `RootModel` as the type that it wraps, which is what a file gives."""
        holder = Section(cls, "pydantic", True, lambda _: [])
        inside = Describer(holder, {}, is_frozen=False, aliases=(*self.aliases, cls))
        form = inside.form(with_metadata(cls.model_fields["root"]))
        check = PlainValidator(lambda data: cls.model_validate(data), json_schema_input_type=form.annotation)
        return dataclasses.replace(form, annotation=Annotated[Any, check], marks=form.marks | {"lax"})

    def _typed_dict(self, cls: Any) -> Form:
        inside = Describer(self.holder, names_for(cls), is_frozen=False, aliases=(*self.aliases, cls))
        entries = {key: inside.form(each) for key, each in cls.__annotations__.items()}
        # A quoted annotation hides its qualifier from the class.
        needed = {key for key in cls.__required_keys__ if "NotRequired[" not in str(cls.__annotations__[key])}
        fields = {
            key: form.annotation if key in needed else typing.NotRequired[form.annotation]
            for key, form in entries.items()
        }
        return Form("map", typing.cast(Any, TypedDict)(cls.__name__, fields), entries=entries)

    def _annotated(self, inner: Any, extras: tuple[Any, ...]) -> Form:
        chooser, extras = without_discriminator(extras)
        if any(isinstance(extra, pydantic.ImportString) for extra in extras):
            return Form("text", Annotated[inner, *extras, _ReadAs("import")], marks=frozenset({"custom"}))
        form = (dataclasses.replace(self, tag=chooser) if isinstance(chooser, str) else self).form(inner)
        if isinstance(chooser, Discriminator) and not all(each.is_own for each in form.sections):
            members = (self.form(each).annotation for each in typing.get_args(inner))
            form = dataclasses.replace(form, annotation=Annotated[either(*members), chooser])
        is_read = any(isinstance(each, _READERS) for each in extras)
        if "object" in form.marks and is_read:  # The validator may make one of what a file gives.
            return Form("scalar", Annotated[inner, *extras], form.nullable, frozenset({"custom", "objects"}))
        if self.holder.is_lax:  # The class runs them, and once only.
            rest = tuple(each for each in extras if not isinstance(each, _LEFT_TO_THE_CLASS))
            self.holder.has_reader |= is_read
            self.holder.derives |= len(rest) < len(extras)
            extras = rest
        if not extras:
            return form
        is_strict = any(isinstance(extra, Strict) for extra in extras)
        # A literal with a validator of its own has chosen its spellings.
        is_spelt = typing.get_origin(inner) is Literal and isinstance(extras[0], BeforeValidator)
        marks = set(form.marks)
        if any(hasattr(e, _OWN_SCHEMA) and not isinstance(e, _VALIDATORS) for e in extras):
            marks.add("custom")
        if any(extra is _FROM_ITS_FILE for extra in extras):
            marks.add("path")
        checked = inner if is_strict or is_spelt else form.annotation
        annotation: Any = Annotated[checked, *extras]
        return dataclasses.replace(form, annotation=annotation, marks=frozenset(marks))

    def _union(self, arguments: tuple[Any, ...]) -> Form:
        members = [self.form(each) for each in arguments if each is not types.NoneType]
        nothing = [None] if types.NoneType in arguments or any(each.nullable for each in members) else []
        sections = [member for member in members if member.kind == "section"]
        if len(sections) > 1:
            members = [
                variants_form(sections, self.tag),
                *(each for each in members if each.kind != "section"),
            ]
        if len(members) == 1:
            annotation = either(members[0].annotation, *nothing)
            return dataclasses.replace(members[0], annotation=annotation, nullable=bool(nothing))

        containers = [member for member in members if member.kind not in ("text", "scalar")]
        for kinds in (("section", "map", "free"), ("list", "free")):
            alike = [member for member in containers if member.kind in kinds]
            inside = [each for member in alike for part in member.parts() for each in part.sections]
            if len(alike) > 1 and self.holder.is_own and any(each.is_own for each in inside):
                # A saved file leaves defaults out, and with them whatever told the members apart.
                raise TypeError(
                    "a union cannot hold a section beside a like container: give each its own field"
                )
        annotation = either(*self._words_last(members), *nothing)
        scalars = [member for member in members if member not in containers]
        of_one_type = {"boolean", "float"}
        if any("object" not in each.marks for each in members):
            of_one_type.add("object")
        marks = frozenset(mark for member in scalars for mark in member.marks if mark not in of_one_type)
        rest = Form("scalar", annotation, bool(nothing), marks)
        if not containers:
            return rest
        main = containers[0] if len(containers) == 1 else Form("scalar")
        return dataclasses.replace(
            main, annotation=annotation, nullable=bool(nothing), members=(*containers, rest)
        )

    def _words_last(self, members: list[Form]) -> abc.Iterator[Any]:
        """Orders a union's members so that `on` is a boolean only if no other member takes it."""
        is_boolean = [member.annotation == _BOOLEAN for member in members]
        for member, is_so in zip(members, is_boolean, strict=True):
            yield Annotated[bool, Strict()] if is_so else member.annotation
        if any(is_boolean):
            yield Annotated[bool, BeforeValidator(spellings.boolean_word_as_number), _NOT_IN_SCHEMA]

    def _choice(self, annotation: Any) -> Form:
        members: abc.Mapping[str, enum.Enum] = getattr(annotation, "__members__", {})
        names = {name: member.value for name, member in members.items()}
        choices = tuple(
            map(spellings.written, dict.fromkeys(members.values()) or typing.get_args(annotation))
        )
        if members:
            values = {each: each for each in names.values() if isinstance(each, str | int | float)}
        else:
            values = dict(zip(choices, typing.get_args(annotation), strict=True))
        spelt = BeforeValidator(spellings.one_of(values, names))
        is_nullable = None in choices and not self.holder.is_own  # In `Settings`, this null resets.
        has_numbers = any(type(each) in (int, float) for each in choices)
        marks = frozenset[Mark]({"spelt", "number"} if has_numbers else {"spelt"})
        return Form("scalar", Annotated[annotation, spelt], is_nullable, marks, choices, tuple(names))

    def _list(self, origin: Any, arguments: tuple[Any, ...]) -> Form:
        holder = _LISTS[origin]
        is_unchecked = origin is abc.Collection and self.holder.is_lax  # pydantic does not know it.
        if is_unchecked or (not arguments and origin is abc.Sequence):  # Text is one too.
            return Form("list", list if is_unchecked else origin, item=self._free)
        if origin is tuple and arguments and arguments[-1] is not ...:
            items = tuple(map(self.form, arguments))
            return Form(
                "list", types.GenericAlias(tuple, tuple(each.annotation for each in items)), items=items
            )
        item = self.form(arguments[0]) if arguments else self._free
        annotation: Any = types.GenericAlias(
            holder, (item.annotation, ...) if origin is tuple else item.annotation
        )
        if origin in (abc.Sequence, abc.Collection) and self.holder.is_own:
            annotation = Annotated[annotation, AfterValidator(FrozenList)]
        return Form("list", annotation, item=item)

    def _map(self, origin: Any, arguments: tuple[Any, ...]) -> Form:
        marks: set[Mark] = set() if self.is_frozen else {"nulls"}
        if origin is collections.defaultdict and arguments:  # pydantic makes its factory of the plain type.
            return Form(
                "map", origin[arguments], marks=frozenset({*marks, "lax"}), item=self.form(arguments[1])
            )
        if not arguments and origin is not collections.Counter:
            return Form("map", origin, marks=frozenset(marks), item=self._free)
        if origin is collections.Counter:
            arguments = (*(arguments or (str,)), int)
        key, item = map(self.form, arguments)
        if not self.holder.is_own and not item.nullable:
            marks.clear()
        is_text = key.kind in ("text", "free") or (
            key.choices and all(isinstance(c, str) for c in key.choices)
        )
        is_text = is_text or str in typing.get_args(arguments[0])
        read: Any = key.annotation
        if not is_text:
            marks.add("keyed")
            read = either(read, Annotated[read, BeforeValidator(spellings.scalar_in), _NOT_IN_SCHEMA])
        annotation: Any = types.GenericAlias(_MAPS[origin], (read, item.annotation))
        if key.kind not in ("text", "free"):
            annotation = Annotated[annotation, WrapValidator(spellings.typed_keys)]
        if origin is collections.Counter:
            annotation = Annotated[annotation, AfterValidator(collections.Counter)]
        elif origin is abc.Mapping and self.is_frozen:
            annotation = Annotated[annotation, AfterValidator(FrozenMap)]
        return Form("map", annotation, marks=frozenset(marks), key=key, item=item)

    def _pydantic_type(self, annotation: Any, origin: Any) -> Form:
        """Describes any other type, which is left to pydantic to read and write."""
        if hasattr(origin, "get_secret_value"):
            guarded = Annotated[annotation, BeforeValidator(spellings.no_mask)]
            return Form("text", guarded, marks=frozenset({"secret"}))
        if annotation is pydantic.ImportString:
            return Form("text", Annotated[annotation, _ReadAs("import")], marks=frozenset({"custom"}))
        marks: frozenset[Mark] = frozenset({"custom"})
        if annotation in (datetime.timedelta, pydantic.ByteSize):
            extras: list[Any] = [BeforeValidator(spellings.no_boolean)]
            if annotation is datetime.timedelta:
                extras += BeforeValidator(spellings.duration), _ReadAs("duration")
            else:
                extras += (_ReadAs("size"),)
            return Form("scalar", Annotated[annotation, *extras], marks=marks | {"spelt", "number"})
        if isinstance(origin, type) and issubclass(origin, os.PathLike):
            return Form("text", annotation, marks=marks | {"text"})
        if not _can_be_data(annotation):
            is_checkable = isinstance(origin, type) and not getattr(origin, "_is_protocol", False)
            return object_form(origin if is_checkable else None, getattr(origin, "__name__", str(origin)))
        marks |= frozenset[Mark]({"lax", "secret"} if _has_secret(annotation, set()) else {"lax"})
        if hasattr(origin, "_field_defaults") and origin not in self.aliases:  # a NamedTuple
            inside = Describer(self.holder, names_for(origin), False, aliases=(*self.aliases, origin))
            return Form(
                "list",
                annotation,
                marks=marks,
                items=tuple(map(inside.form, origin.__annotations__.values())),
            )
        return Form("scalar", annotation, marks=marks)


def _can_be_data(annotation: Any) -> bool:
    try:
        schema = describing(pydantic.TypeAdapter, annotation).core_schema
    except pydantic.PydanticUserError:
        return False
    return not isinstance(schema, dict) or schema["type"] not in ("is-instance", "is-subclass", "callable")


def _has_secret(annotation: Any, seen: set[int]) -> bool:
    seen.add(id(annotation))
    fields = [info.annotation for info in getattr(annotation, "model_fields", {}).values()]
    inner = (each for each in (*typing.get_args(annotation), *fields) if id(each) not in seen)
    return hasattr(annotation, "get_secret_value") or any(_has_secret(each, seen) for each in inner)
