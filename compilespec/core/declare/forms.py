"""The one description of a type, which loading, rules, saving, the schema and the fingerprint all walk."""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

import pydantic

from compilespec.core.declare.spellings import number_in
from compilespec.core.keypath import KeyPath, entries, value_at
from compilespec.core.text.parsed import is_template

T = TypeVar("T")
REQUIRED: Any = dataclasses.MISSING
CONFIG = pydantic.ConfigDict(
    extra="forbid",
    allow_inf_nan=False,
    validate_default=True,
    hide_input_in_errors=True,
    arbitrary_types_allowed=True,
)
# Whether pydantic is making a schema for us, and not for a user's model that holds `Settings`.
IS_DESCRIBING: ContextVar[bool] = ContextVar("is_describing", default=False)

Kind = Literal["settings", "dataclass", "pydantic"]
Mark = Literal[
    "boolean",
    "custom",  # pydantic knows how it is written
    "float",
    "keyed",  # a map whose keys are not text
    "lax",  # pydantic's own rules check it, and they overlook some faults
    "nulls",  # a map in which null is a value
    "number",
    "object",  # only Python can give it
    "objects",  # it may be such a value
    "path",
    "secret",
    "spelt",  # we read it in another way than pydantic does
    "text",
    # Of sections:
    "adopted",  # its class is a user's own dataclass or pydantic class, and not a `Settings`
    "aliased",  # a key has other names
    "derives",  # its class may work values out for itself
    "migrates",  # it has had several versions
    "nested aliases",  # pydantic finds a field by an `AliasPath`
    "outdated",  # it has a version or deprecated keys
    "rules",
    "templates",  # a default is OmegaConf's `???` or `${...}`
    "typed maps",  # other values choose the class of a map's settings
    "varying",  # a default may differ between processes
    "versioned",
]


def describing(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Calls a function of pydantic's that makes a schema of our annotations."""
    token = IS_DESCRIBING.set(True)
    try:
        return function(*arguments, **options)
    finally:
        IS_DESCRIBING.reset(token)


@dataclasses.dataclass(eq=False, repr=False)  # Freezing would slow down every start.
class Form:
    """A type: how a file gives it, how pydantic checks it, and the forms of its parts."""

    kind: Literal["section", "list", "map", "text", "free", "scalar"]
    annotation: Any = Any  # as pydantic should check it
    nullable: bool = False
    marks: frozenset[Mark] = frozenset()
    choices: tuple[Any, ...] = ()  # of a literal or an enum, as a file spells them
    names: tuple[str, ...] = ()  # of an enum's members
    section: "Section | None" = None
    variants: "Variants | None" = None
    key: "Form | None" = None  # of a map
    item: "Form | None" = None
    items: "tuple[Form, ...]" = ()  # of a tuple of fixed length
    entries: "Mapping[Any, Form] | None" = None  # of a TypedDict
    members: "tuple[Form, ...]" = ()  # of a union: each container, and last the scalars as one

    def of(self, value: Any, default: Any = None) -> "Form":
        """The member of a union that this data or object belongs to."""
        if self.members:
            is_list = isinstance(value, list | tuple | set | frozenset)
            if not is_list and not isinstance(value, Mapping):
                holders = (member for member in self.members if member.has_instance(value))
                return next(holders, self.members[-1]).of(value) if value is not None else self
            kinds = ("list",) if is_list else ("section", "map")
            fitting = [member for member in self.members if member.kind in kinds]
            if len(fitting) > 1 and not is_list and value:  # A section beside a map takes its own keys.
                fitting = [member for member in fitting if member.has_keys(value)][:1]
            return fitting[0].of(value, default) if len(fitting) == 1 else self
        if self.variants is None:
            return self
        section = self.variants.named_by(value) or self.variants.named_by(default)
        section = section or self.variants.likeliest(value)
        return self._variant(section)

    @functools.cache  # noqa: B019  A form lives as long as its class.
    def _variant(self, section: "Section | None") -> "Form":
        return Form("section", self.annotation, self.nullable, section=section, variants=self.variants)

    def child(self, step: str | int) -> "Form | None":
        if self.kind == "section":
            if field := self.field(step):
                return field.form
            return ANY if self.section and self.section.is_open and isinstance(step, str) else None
        if self.kind == "free":
            return self
        if self.kind == "list" and not isinstance(step, int):
            return None
        if self.entries is not None:
            return self.entries.get(step)
        if self.item or self.items:
            return self.item or value_at(self.items, (step,))
        return next(filter(None, (member.child(step) for member in self.members)), None)

    def field(self, key: str | int) -> "Field | None":
        return next((each.fields[key] for each in self.sections if key in each.fields), None)

    def key_for(self, step: str | int) -> str | int:
        """The setting's own key, for an alias or a spelling with hyphens. Any other step stays as it is."""
        if (
            not isinstance(step, str)
            or self.field(step)
            or any(step in each.deprecated for each in self.sections)
        ):
            return step
        known = (each.spellings.get(step.replace("-", "_")) for each in self.sections_here)
        return next(filter(None, known), step)

    def has_keys(self, data: Mapping[Any, Any]) -> bool:
        keys = {str(key).replace("-", "_") for key in data} - {"extends", "bc_version"}
        return any(keys <= each.spellings.keys() for each in self.sections)

    @property
    def sections_here(self) -> "tuple[Section, ...]":
        """The sections of this form, or of the members of its union."""
        return self.sections or tuple(each for member in self.members for each in member.sections)

    @functools.cached_property
    def has_sections(self) -> bool:
        """Whether it is a section, or a container or union that has one."""
        return any(part.sections for part in self.parts())

    def has_instance(self, value: Any) -> bool:
        return any(isinstance(value, each.cls) for each in self.sections)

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
        """Gives the default one step down, where this section's default is `own_default`."""
        field = self.field(step)
        if field is None:
            return value_at(own_default, (step,))
        return field.default_in(own_default) if self.has_instance(own_default) else field.default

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

    def holds_any(self, *marks: Mark) -> bool:
        return not self._marks_inside.isdisjoint(marks)

    def is_or_lists(self, mark: Mark) -> bool:
        """Whether this type, or the items of its lists and maps, has the mark. Sections are not entered."""
        inner = (*self.members, *self.items, *filter(None, [self.item]))
        return mark in self.marks or any(part.is_or_lists(mark) for part in inner)

    def parts(self) -> "Iterator[Form]":
        yield self
        for part in (*self.members, *self.items, *(self.entries or {}).values(), *filter(None, [self.item])):
            yield from part.parts()

    @property
    def sections(self) -> "tuple[Section, ...]":
        return (self.section,) if self.section else self.variants.sections if self.variants else ()

    @functools.cached_property
    def adapter(self) -> pydantic.TypeAdapter[Any]:
        """pydantic's validator for a tuple of one such value. A bare model would refuse our configuration."""
        return describing(pydantic.TypeAdapter, types.GenericAlias(tuple, self.annotation), config=CONFIG)

    @functools.cached_property
    def sections_inside(self) -> "list[Section]":
        """The sections of this form, and those at any depth below."""
        found: dict[Section, None] = {}
        pending = [self]
        for section in (each for form in pending for part in form.parts() for each in part.sections):
            if section not in found:
                found[section] = None
                pending += (field.form for field in section.fields.values())
        return list(found)

    @functools.cached_property
    def _marks_inside(self) -> frozenset[Mark]:
        forms = (self, *(field.form for section in self.sections_inside for field in section.fields.values()))
        holders: tuple[Form | Section, ...] = (
            *(part for form in forms for part in form.parts()),
            *self.sections_inside,
        )
        return frozenset(mark for each in holders for mark in each.marks)


FREE = Form("free")
# `Any` as it may hold Python objects: UNFROZEN in `Settings`, and ANY in an adopted class.
UNFROZEN = Form("free", marks=frozenset({"objects"}))
ANY = Form("free", nullable=True, marks=frozenset({"keyed", "objects"}))


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Field:
    """A declared setting, as the rest of the core sees it."""

    attribute: str
    keys: tuple[str, ...]  # that the class takes; a saved file has the first
    form: Form
    constant: Any = REQUIRED
    factory: Callable[[], Any] | None = None
    is_required: bool = False
    varies: bool = False  # The default is only what this process got.
    is_argument: bool = True  # No file can give an `init=False` field.
    is_stored: bool = True  # No object holds an `InitVar`.
    metadata: Mapping[str, Any]

    @functools.cached_property
    def default(self) -> Any:
        """The default, or REQUIRED if there is none. A factory may be slow, so it is called on first use."""
        plain = next((each for each in self.form.sections if each.cls is self.factory), None)
        try:
            return plain.blank if plain else self.factory() if self.factory else self.constant
        except Exception:  # It needs other fields or another machine. The class calls it when it must.
            return REQUIRED

    def default_in(self, holder: Any) -> Any:
        """The default, where that of the whole section is the object `holder`."""
        return getattr(holder, self.attribute, self.default)

    @functools.cached_property
    def in_fingerprint(self) -> bool:
        return bool(self.metadata.get("fingerprint", True))

    @functools.cached_property
    def ordered(self) -> bool:
        return bool(self.metadata.get("ordered", True))


class Section:
    """A settings class of any kind. Its fields are described on first use, as they may refer back to it."""

    def __init__(
        self, cls: Any, kind: Kind, is_lax: bool, describe: "Callable[[Section], list[Field]]"
    ) -> None:
        self.cls, self.kind, self.is_lax, self._describe = cls, kind, is_lax, describe
        self.is_own = kind == "settings"
        self.form = Form("section", cls, section=self)
        self.bc_version: int | None = self.member("bc_version", object)
        self.is_foreign = (
            self.is_own and self.bc_version == 0
        )  # It is in another tool's format, as Glow's are.
        self.migrations: Mapping[int, Callable[[Any], Any]] = self.member("migrations", Mapping) or {}
        self.deprecated: Mapping[str, str] = self.member("deprecated", Mapping) or {}
        self.known_as: Mapping[str, str] = self.member("known_as", Mapping) or {}
        self.brief_help = bool(self.member("brief_help", bool))
        self.shorthand: str | None = cls.shorthand if self.is_own else None
        self.config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
        self.is_open = kind == "pydantic" and self.config.get("extra") == "allow"
        # `describe` sets these.
        self.has_reader = False  # A validator of the class sees values before their types are checked.
        self.reads_keys = False  # It may also take keys that are no fields.
        self.nested_aliases: set[str | int] = set()  # the keys under which an `AliasPath` looks
        self.derives = False
        self.has_rules = False
        self.has_typed_maps = False

    def member(self, name: str, kind: Any) -> Any:
        """Gives a class attribute of this type. A user's field, or a member of another type, is ignored."""
        fields = (
            dataclasses.fields(self.cls) if dataclasses.is_dataclass(self.cls) and not self.is_own else ()
        )
        found = None if any(each.name == name for each in fields) else getattr(self.cls, name, None)
        return found if isinstance(found, kind) else None

    def version_of(self, data: Mapping[str, Any]) -> Any:
        own = self.member("version_of", Callable)
        version = own(data) if own else data.get("bc_version", 1)
        return number_in(version) or version

    def is_blank(self, value: Any) -> bool:
        """Whether it is the object that `blank` gave. Asking does not make one."""
        return "blank" in vars(self) and value is self.blank

    @functools.cached_property
    def blank(self) -> Any:
        """What the class gives with no arguments. Never hand it out, as it may be mutable."""
        return self.cls()

    @functools.cached_property
    def all_fields(self) -> dict[Any, Field]:
        """Every field by its key, including those with `init=False`, which no file can give."""
        return {field.keys[0]: field for field in self._describe(self)}

    @functools.cached_property
    def fields(self) -> dict[Any, Field]:
        return {key: field for key, field in self.all_fields.items() if field.is_argument}

    @functools.cached_property
    def spellings(self) -> dict[str, str]:
        """Each key, by all of its names, with underscores."""
        names = {name: key for key, field in self.fields.items() for name in field.keys}
        names |= {key: key for key in self.deprecated}
        return {name.replace("-", "_"): key for name, key in names.items()}

    @functools.cached_property
    def marks(self) -> frozenset[Mark]:
        fields = self.fields.values()
        has: dict[Mark, object] = {
            "adopted": not self.is_own,
            "aliased": any(field.keys[1:] or "-" in field.keys[0] for field in fields),
            "derives": self.derives,
            "lax": self.is_lax,
            "nested aliases": self.nested_aliases,
            "templates": any(is_template(field.constant) for field in fields),
            "rules": self.has_rules,
            "typed maps": self.has_typed_maps,
            "versioned": self.bc_version is not None,
            "migrates": (self.bc_version or 0) > 1,
            "outdated": self.bc_version is not None or self.deprecated,
            "varying": any(field.varies for field in fields),
        }
        return frozenset(mark for mark, is_so in has.items() if is_so)


class Variants:
    """The sections of a union. They are inspected on first use, as one may not be fully defined yet."""

    def __init__(self, sections: Iterable[Section], tag: str | None) -> None:
        self.sections = tuple(sections)
        self._given_tag = tag

    @functools.cached_property
    def tag(self) -> str | None:
        """The key of the Literal field that tells them apart. Adopted classes need not have one."""
        for key, first in self.sections[0].fields.items():
            if self._given_tag in (None, first.attribute):
                choices = [
                    each.fields[key].form.choices if key in each.fields else () for each in self.sections
                ]
                if all(choices) and sum(map(len, choices)) == len({c for each in choices for c in each}):
                    return str(key)
        return None

    @functools.cached_property
    def by_tag(self) -> dict[Any, Section]:
        tagged = self.sections if self.tag else ()
        return {choice: each for each in tagged for choice in each.fields[self.tag].form.choices}

    def tag_in(self, data: Any) -> Any:
        is_short = isinstance(data, str) and any(each.shorthand == self.tag for each in self.sections)
        return None if self.tag is None else data if is_short else value_at(data, (self.tag,))

    def named_by(self, value: Any) -> Section | None:
        if type(value) not in (dict, str):
            classes = (each for cls in type(value).__mro__ for each in self.sections if each.cls is cls)
            if found := next(classes, None):
                return found
        tag = self.tag_in(value)
        tag = getattr(tag, "value", tag)
        if isinstance(tag, str) and tag not in self.by_tag:
            return next(
                (each for name, each in self.by_tag.items() if str(name).lower() == tag.lower()), None
            )
        return self.by_tag.get(tag) if isinstance(tag, str | int) else None

    def likeliest(self, data: Any) -> Section | None:
        """Guesses the section from the keys of data with no tag, such as one layer of several."""
        return self.by_likelihood(data)[0] if isinstance(data, Mapping) and (data or not self.tag) else None

    def by_likelihood(self, data: Mapping[Any, Any]) -> list[Section]:
        def misfit(section: Section) -> tuple[int, bool]:
            known = sum(str(key).replace("-", "_") in section.spellings for key in data)
            is_short = any(field.is_required and key not in data for key, field in section.fields.items())
            return -known, is_short and not self.tag

        return sorted(self.sections, key=misfit)


@functools.cache
def fields_holding(section: Section, mark: Mark) -> dict[str, Field]:
    return {key: field for key, field in section.fields.items() if field.form.holds(mark)}
