"""From a field's annotation to its form: no coercion, but the spellings that people type.

pydantic's own strict mode will not do, as it also refuses a list for a tuple and a dict for a section.
"""

import collections
import copy
import dataclasses
import datetime
import enum
import os
import sys
import types
import typing
from collections import abc
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Discriminator, Strict, Tag, WrapValidator
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema

from compilespec.core.declare import spellings
from compilespec.core.declare.forms import FREE, Form, Mark, Section, Variants
from compilespec.core.frozen_map import FrozenList, FrozenMap, freeze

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
_ALWAYS_STRICT = (tuple, list, set, frozenset, dict, abc.Mapping, abc.Collection)
_NOT_IN_SCHEMA: Any = SkipJsonSchema()  # type: ignore[type-arg]
_VALIDATORS = (BeforeValidator, AfterValidator, WrapValidator)


class _Reads:
    """Tells the schema, and so the compatibility gate, that text here is not taken as it stands."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {**handler(schema), "x-reads": self.name}


_FROM_ITS_FILE = _Reads("relative path")
RelativePath = Annotated[Path, AfterValidator(spellings.absolute), _FROM_ITS_FILE]
"""A path that is relative to the file that gives it. In Python it is an absolute `Path`."""


@dataclasses.dataclass(eq=False, repr=False)
class Describer:
    names: abc.Mapping[str, Any]  # what a quoted annotation may refer to
    # Inside some types, a release let pydantic coerce. They still do, and an exact twin finds out where.
    lax: bool = False
    exact: bool = False
    tag: str | None = None
    aliases: tuple[Any, ...] = ()  # being expanded

    def form(self, annotation: Any) -> Form:
        origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
        if isinstance(annotation, str | typing.ForwardRef):
            return self._quoted(annotation)
        if annotation in (bool, int, float, str):
            return self._scalar(annotation)
        if annotation is Any:
            return FREE if self.lax else Form("free", Annotated[Any, AfterValidator(freeze)])
        if origin is Annotated:
            return self._annotated(arguments[0], arguments[1:])
        if origin in (typing.Union, types.UnionType):
            return self._union(arguments)
        if origin is Literal or isinstance(annotation, enum.EnumType):
            return self._choice(annotation)
        if isinstance(annotation, type) and issubclass(annotation, Section):
            if not annotation.shorthand:
                return Form("section", annotation, section=annotation)
            short = BeforeValidator(spellings.longhand(annotation.shorthand))
            return Form("section", Annotated[annotation, short], section=annotation)
        if origin in _LISTS or origin in _MAPS:
            inside = self if origin in _ALWAYS_STRICT else dataclasses.replace(self, lax=True)
            return (Describer._list if origin in _LISTS else Describer._map)(inside, origin, arguments)
        if (
            origin is typing.Final
            or isinstance(annotation, typing.NewType)
            or hasattr(origin, "__type_params__")
        ):
            return self._wrapped(annotation, origin, arguments)
        return self._other(annotation, origin)

    @property
    def _is_strict(self) -> bool:
        return self.exact or not self.lax

    def _marks(self, *marks: Mark) -> frozenset[Mark]:
        return frozenset((*marks, "lax") if self.lax else marks)

    def _quoted(self, annotation: Any) -> Form:
        try:
            return self.form(eval(getattr(annotation, "__forward_arg__", annotation), dict(self.names)))
        except NameError:  # pydantic looks it up when it is first needed.
            return Form("scalar", annotation)

    def _scalar(self, kind: Any) -> Form:
        if not self._is_strict:
            annotation = kind
        elif kind is bool:
            annotation = Annotated[bool, Strict(), BeforeValidator(spellings.boolean_word)]
        else:
            annotation = Annotated[kind, Strict()]
        marks = self._marks("boolean") if kind is bool else self._marks()
        return Form("text" if kind is str else "scalar", annotation, marks=marks)

    def _wrapped(self, annotation: Any, origin: Any, arguments: tuple[Any, ...]) -> Form:
        """`Final`, a `NewType` or an alias."""
        inside = dataclasses.replace(self, lax=True, aliases=(*self.aliases, origin))
        if origin is typing.Final:
            form = inside.form(arguments[0] if arguments else Any)
            return dataclasses.replace(form, marks=form.marks - {"nulls"})
        if isinstance(annotation, typing.NewType):
            return inside.form(annotation.__supertype__)
        if isinstance(origin, type) or not hasattr(origin, "__value__") or origin in self.aliases:
            return self._other(annotation, origin)
        inside = dataclasses.replace(inside, names={**vars(sys.modules[origin.__module__]), **self.names})
        form = inside.form(origin.__value__[arguments] if arguments else origin.__value__)
        is_recursive = any(part.annotation is annotation for part in form.parts())
        return self._other(annotation, origin) if is_recursive else form

    def _annotated(self, inner: Any, extras: tuple[Any, ...]) -> Form:
        tag, extras = without_discriminator(extras)
        if any(isinstance(extra, pydantic.ImportString) for extra in extras):
            return Form("text", Annotated[inner, *extras, _Reads("import")], marks=frozenset({"custom"}))
        form = (dataclasses.replace(self, tag=tag) if tag else self).form(inner)
        if not extras:
            return form
        is_strict = any(isinstance(extra, Strict) for extra in extras)
        # A literal with a validator of its own has chosen its spellings.
        is_spelt = typing.get_origin(inner) is Literal and isinstance(extras[0], BeforeValidator)
        marks = set(form.marks)
        if any(hasattr(e, "__get_pydantic_core_schema__") and not isinstance(e, _VALIDATORS) for e in extras):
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
            members = [self._tagged(sections), *(each for each in members if each.kind != "section")]
        if len(members) == 1:
            annotation = _either(members[0].annotation, *nothing)
            return dataclasses.replace(members[0], annotation=annotation, nullable=bool(nothing))

        containers = [member for member in members if member.kind not in ("text", "scalar")]
        for kinds in (("section", "map", "free"), ("list", "free")):
            alike = [member for member in containers if member.kind in kinds]
            if len(alike) > 1 and any(part.sections for member in alike for part in member.parts()):
                # A saved file leaves defaults out, and with them whatever told the members apart.
                raise TypeError(
                    "a union cannot hold a section beside a like container: give each its own field"
                )
        annotation = _either(*self._words_last(members), *nothing)
        scalars = [member for member in members if member not in containers]
        marks = frozenset(mark for member in scalars for mark in member.marks if mark != "boolean")
        if not containers:
            return Form("scalar", annotation, bool(nothing), marks)
        rest = Form("scalar", annotation, bool(nothing), marks)
        main = containers[0] if len(containers) == 1 else Form("scalar")
        return dataclasses.replace(
            main, annotation=annotation, nullable=bool(nothing), members=(*containers, rest)
        )

    def _words_last(self, members: list[Form]) -> abc.Iterator[Any]:
        """`on` is a boolean only if no other member takes it."""
        is_boolean = [self._is_strict and m.annotation == self._scalar(bool).annotation for m in members]
        for member, is_so in zip(members, is_boolean, strict=True):
            yield Annotated[bool, Strict()] if is_so else member.annotation
        if any(is_boolean):
            yield Annotated[bool, BeforeValidator(spellings.boolean_word_as_number), _NOT_IN_SCHEMA]

    def _tagged(self, sections: list[Form]) -> Form:
        variants = Variants((cls for form in sections for cls in form.sections), self.tag)

        def label(value: Any) -> str | None:
            cls = variants.named_by(value)
            if cls is None:
                return None if variants.tag_in(value) is None else "unknown"
            return f"<{variants.classes.index(cls)}>"

        given = {form.section: form.annotation for form in sections}
        labelled = (
            Annotated[given.get(cls) or self.form(cls).annotation, Tag(f"<{index}>")]
            for index, cls in enumerate(variants.classes)
        )
        annotation = Annotated[_either(*labelled), Discriminator(label), _TaggedBy(variants)]  # type: ignore[valid-type]
        return Form("section", annotation, variants=variants)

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
        spelt = BeforeValidator(spellings.one_of(values, names, self._is_strict))
        return Form(
            "scalar", Annotated[annotation, spelt], marks=self._marks(), choices=choices, names=tuple(names)
        )

    def _list(self, origin: Any, arguments: tuple[Any, ...]) -> Form:
        holder = _LISTS[origin]
        if not arguments and origin is abc.Sequence:  # Text is one too.
            return Form("list", origin, item=FREE)
        if origin is tuple and arguments and arguments[-1] is not ...:
            items = tuple(map(self.form, arguments))
            return Form(
                "list", types.GenericAlias(tuple, tuple(each.annotation for each in items)), items=items
            )
        item = self.form(arguments[0]) if arguments else FREE
        annotation: Any = types.GenericAlias(
            holder, (item.annotation, ...) if origin is tuple else item.annotation
        )
        if origin in (abc.Sequence, abc.Collection):
            annotation = Annotated[annotation, AfterValidator(FrozenList)]
        return Form("list", annotation, item=item)

    def _map(self, origin: Any, arguments: tuple[Any, ...]) -> Form:
        marks: set[Mark] = {"nulls"} if self.lax else set()
        if origin is collections.defaultdict and arguments:  # pydantic makes its factory of the plain type.
            return Form("map", origin[arguments], marks=frozenset(marks), item=self.form(arguments[1]))
        if not arguments and origin is not collections.Counter:
            return Form("map", origin, marks=frozenset(marks), item=FREE)
        if origin is collections.Counter:
            arguments = (*(arguments or (str,)), int)
        key, item = map(self.form, arguments)
        is_text = key.kind in ("text", "free") or (
            key.choices and all(isinstance(c, str) for c in key.choices)
        )
        is_text = is_text or str in typing.get_args(arguments[0])
        read: Any = key.annotation
        if not is_text:
            marks.add("keyed")
            read = _either(read, Annotated[read, BeforeValidator(spellings.scalar_in), _NOT_IN_SCHEMA])
        annotation: Any = types.GenericAlias(_MAPS[origin], (read, item.annotation))
        if key.kind not in ("text", "free"):
            annotation = Annotated[annotation, WrapValidator(spellings.typed_keys)]
        if origin is collections.Counter:
            annotation = Annotated[annotation, AfterValidator(collections.Counter)]
        elif origin is abc.Mapping and not self.lax:
            annotation = Annotated[annotation, AfterValidator(FrozenMap)]
        return Form("map", annotation, marks=frozenset(marks), item=item)

    def _other(self, annotation: Any, origin: Any) -> Form:
        """A type that pydantic reads and writes."""
        if hasattr(origin, "get_secret_value"):
            guarded = Annotated[annotation, BeforeValidator(spellings.no_mask)]
            return Form("text", guarded, marks=frozenset({"secret"}))
        if annotation is pydantic.ImportString:
            return Form("text", Annotated[annotation, _Reads("import")], marks=frozenset({"custom"}))
        marks: frozenset[Mark] = frozenset({"custom"})
        if annotation in (datetime.timedelta, pydantic.ByteSize):
            extras: list[Any] = [BeforeValidator(spellings.no_boolean)] if self.exact else []
            if annotation is datetime.timedelta:
                extras += BeforeValidator(spellings.duration), _Reads("duration")
            else:
                extras += (_Reads("size"),)
            return Form("scalar", Annotated[annotation, *extras], marks=marks | {"lax"})
        if hasattr(origin, "model_fields"):
            return Form(
                "scalar",
                annotation,
                marks=marks | ({"lax", "secret"} if _has_secret(origin, set()) else {"lax"}),
            )
        is_text = isinstance(origin, type) and issubclass(origin, os.PathLike)
        return Form("text" if is_text else "scalar", annotation, marks=marks)


class _TaggedBy:
    def __init__(self, variants: Variants) -> None:
        self._variants = variants

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        tag = self._variants.tag
        return {"anyOf": [{**each, "required": [tag], "x-tag": tag} for each in handler(schema)["oneOf"]]}


def without_discriminator(extras: tuple[Any, ...]) -> tuple[str | None, tuple[Any, ...]]:
    """The tag that pydantic's way of naming one gives, and the rest. Our own reads any letter case."""
    tag, rest = None, []
    for extra in extras:
        if isinstance(extra, Discriminator | FieldInfo) and extra.discriminator is not None:
            named = getattr(extra.discriminator, "discriminator", extra.discriminator)
            tag = named if isinstance(named, str) else None
            if isinstance(extra, Discriminator):
                continue
            extra = copy.copy(extra)
            extra.discriminator = None
            extra._attributes_set = {k: v for k, v in extra._attributes_set.items() if k != "discriminator"}
        rest.append(extra)
    return tag, tuple(rest)


def _has_secret(annotation: Any, seen: set[int]) -> bool:
    seen.add(id(annotation))
    fields = [info.annotation for info in getattr(annotation, "model_fields", {}).values()]
    inner = (each for each in (*typing.get_args(annotation), *fields) if id(each) not in seen)
    return hasattr(annotation, "get_secret_value") or any(_has_secret(each, seen) for each in inner)


def _either(*annotations: Any) -> Any:
    return typing.Union[annotations]  # noqa: UP007
