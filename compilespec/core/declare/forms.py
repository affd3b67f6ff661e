"""The one description of a type, which loading, rules, saving, the schema and the fingerprint all walk."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar, cast

import pydantic

from compilespec.core.diagnostics import Diagnostic
from compilespec.core.keypath import KeyPath, entries, value_at

REQUIRED: Any = dataclasses.MISSING
CONFIG = pydantic.ConfigDict(
    extra="forbid", allow_inf_nan=False, validate_default=True, hide_input_in_errors=True
)
_Function = TypeVar("_Function", bound=Callable[..., Any])

Mark = Literal[
    "boolean",
    "custom",  # pydantic knows how it is written
    "keyed",  # a map whose keys are not text
    "lax",  # it takes values that it should refuse, as a release did
    "nulls",  # a map in which null is a value
    "path",
    "secret",
    # Of sections:
    "outdated",  # it has a version or deprecated keys
    "rules",
    "varying",  # a default may differ between processes
    "versioned",
]


@dataclasses.dataclass(eq=False, repr=False)  # Freezing would slow down every start.
class Form:
    kind: Literal["section", "list", "map", "text", "free", "scalar"]
    annotation: Any = Any  # as pydantic should check it
    nullable: bool = False
    marks: frozenset[Mark] = frozenset()
    choices: tuple[Any, ...] = ()  # of a literal or an enum, as a file spells them
    names: tuple[str, ...] = ()  # of an enum's members
    section: "type[Section] | None" = None
    variants: "Variants | None" = None
    item: "Form | None" = None
    items: "tuple[Form, ...]" = ()  # of a tuple of fixed length
    members: "tuple[Form, ...]" = ()  # of a union: each container, and last the scalars as one

    def of(self, value: Any, default: Any = None) -> "Form":
        """The member of a union that this data or object belongs to."""
        if self.members:
            is_list = isinstance(value, list | tuple | set | frozenset)
            if not is_list and not isinstance(value, Mapping | Section):
                return self.members[-1] if value is not None else self
            kinds = ("list",) if is_list else ("section", "map")
            fitting = [member for member in self.members if member.kind in kinds]
            return fitting[0].of(value, default) if len(fitting) == 1 else self
        if self.variants is None:
            return self
        section = self.variants.named_by(value) or self.variants.named_by(default)
        section = section or self.variants.likeliest(value)
        return Form("section", nullable=self.nullable, section=section, variants=self.variants)

    def child(self, step: str | int) -> "Form | None":
        if self.kind == "section":
            field = self.field(step)
            return field.form if field else None
        if self.kind == "free":
            return self
        if self.kind == "list" and not isinstance(step, int):
            return None
        if self.item or self.items:
            return self.item or value_at(self.items, (step,))
        return next(filter(None, (member.child(step) for member in self.members)), None)

    def field(self, key: str | int) -> "Field | None":
        return next((cls._fields[key] for cls in self.sections if key in cls._fields), None)

    def along(self, path: KeyPath, data: Any) -> "list[Form | None]":
        """This form, and the one after each step of `path`. `data` decides between members."""
        forms: list[Form | None] = [self.of(data)]
        default = None
        for step in path:
            parent, data = forms[-1], value_at(data, (step,))
            child, default = parent and parent.child(step), parent and parent.default_at(step, default)
            forms.append(child and child.of(data, default))
        return forms

    def default_at(self, step: str | int, own_default: Any) -> Any:
        """A section's default may be an instance with values of its own."""
        field = self.field(step)
        if field is None:
            return value_at(own_default, (step,))
        return (
            getattr(own_default, field.attribute) if isinstance(own_default, self.sections) else field.default
        )

    def places(self, data: Any, mark: Mark, path: KeyPath = ()) -> "Iterator[tuple[KeyPath, Form, Any]]":
        """The values in `data` whose types have the mark somewhere inside, outermost first."""
        if self.holds(mark):
            form = self.of(data)
            yield path, form, data
            for step, entry in entries(data):
                if child := form.child(step):
                    yield from child.places(entry, mark, (*path, step))

    def holds(self, mark: Mark) -> bool:
        return mark in self._marks_inside

    def is_or_lists(self, mark: Mark) -> bool:
        """As `holds`, but not looking into sections."""
        return any(mark in part.marks for part in self.parts())

    def parts(self) -> "Iterator[Form]":
        yield self
        for part in (*self.members, *self.items, *([self.item] if self.item else [])):
            yield from part.parts()

    @property
    def sections(self) -> "tuple[type[Section], ...]":
        return (self.section,) if self.section else self.variants.classes if self.variants else ()

    @functools.cached_property
    def adapter(self) -> pydantic.TypeAdapter[Any]:
        """For one value in a tuple, since a model by itself would refuse our configuration."""
        return pydantic.TypeAdapter(tuple[self.annotation], config=CONFIG)  # type: ignore[name-defined]

    @functools.cached_property
    def _marks_inside(self) -> frozenset[Mark]:
        found: set[Mark] = set()
        seen: set[type[Section]] = set()
        pending = [self]
        for part in (part for form in pending for part in form.parts()):
            found |= part.marks
            for cls in (each for each in part.sections if each not in seen):
                seen.add(cls)
                found |= marks_of(cls)
                pending += (field.form for field in cls._fields.values())
        return frozenset(found)


FREE = Form("free")


@dataclasses.dataclass(eq=False, repr=False)
class Field:
    """A declared setting, as the rest of the core sees it."""

    attribute: str  # Its key in a file is the same, unless it has an alias.
    form: Form
    exact: Form | None  # Where the form is lax, its twin that is not.
    default: Any
    varies: bool  # The default is only what this process got.
    in_fingerprint: bool
    ordered: bool


class Variants:
    """The sections of a union. One of them may still be being defined, so they are looked at late."""

    def __init__(self, classes: "Iterable[type[Section]]", tag: str | None) -> None:
        self.classes = tuple(classes)
        self._given_tag = tag

    @functools.cached_property
    def tag(self) -> str:
        for key, first in self.classes[0]._fields.items():
            if self._given_tag in (None, first.attribute):
                choices = [
                    cls._fields[key].form.choices if key in cls._fields else () for cls in self.classes
                ]
                if all(choices) and sum(map(len, choices)) == len({c for each in choices for c in each}):
                    return str(key)
        names = " | ".join(cls.__name__ for cls in self.classes)
        raise TypeError(f"the members of {names} need a Literal field whose values tell them apart")

    @functools.cached_property
    def by_tag(self) -> "dict[Any, type[Section]]":
        return {choice: cls for cls in self.classes for choice in cls._fields[self.tag].form.choices}

    def tag_in(self, data: Any) -> Any:
        is_short = isinstance(data, str) and any(cls.shorthand == self.tag for cls in self.classes)
        return data if is_short else value_at(data, (self.tag,))

    def named_by(self, value: Any) -> "type[Section] | None":
        if isinstance(value, Section):
            return next((cls for cls in type(value).__mro__ if cls in self.classes), None)
        tag = self.tag_in(value)
        tag = getattr(tag, "value", tag)
        if isinstance(tag, str) and tag not in self.by_tag:
            return next((cls for name, cls in self.by_tag.items() if str(name).lower() == tag.lower()), None)
        return self.by_tag.get(tag) if isinstance(tag, str | int) else None

    def likeliest(self, data: Any) -> "type[Section] | None":
        """For one layer of several, which need not repeat the tag."""
        if not isinstance(data, Mapping) or not data:
            return None
        return max(self.classes, key=lambda cls: len(data.keys() & {*cls._fields, *cls.deprecated}))


class Section:
    """The base of `Settings`: what the modules below that class may ask of one."""

    if TYPE_CHECKING:
        bc_version: ClassVar[int | None]
        migrations: ClassVar[Mapping[int, Callable[[Any], Any]]]
        deprecated: ClassVar[Mapping[str, str]]
        known_as: ClassVar[Mapping[str, str]]
        shorthand: ClassVar[str | None]
        _fields: ClassVar[Mapping[Any, Field]]  # by key
        _hashed: ClassVar[Mapping[Any, Field]]  # those, and the `init=False` fields, which no file can give
        _form: ClassVar[Form]

        def check(self) -> Iterable[Diagnostic]: ...
        def to_dynamic(self) -> dict[str, Any]: ...
        @classmethod
        def version_of(cls, data: Mapping[str, Any]) -> Any: ...
        @classmethod
        def _decode(cls, data: Any) -> tuple[Self | None, list[Diagnostic]]: ...


def per_class(function: _Function) -> _Function:
    """`functools.cache`, whose own signature makes mypy think that a class is not hashable."""
    return cast(_Function, functools.cache(function))


@per_class
def marks_of(cls: type[Section]) -> frozenset[Mark]:
    has: dict[Mark, object] = {
        "rules": sum("check" in vars(base) for base in cls.__mro__) > 1,
        "versioned": cls.bc_version is not None,
        "outdated": cls.bc_version is not None or cls.deprecated,
        "varying": any(field.varies for field in cls._fields.values()),
    }
    return frozenset(mark for mark, is_so in has.items() if is_so)


@per_class
def fields_holding(cls: type[Section], mark: Mark) -> dict[str, Field]:
    return {key: field for key, field in cls._fields.items() if field.form.holds(mark)}
