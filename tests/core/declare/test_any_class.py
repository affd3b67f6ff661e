"""What holds for any class. The classes are drawn at random, as well as their values."""

import contextlib
import dataclasses
import enum
import tempfile
import warnings
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pytest
from hypothesis import assume, strategies as st
from pydantic import BaseModel, ByteSize, Field, TypeAdapter, ValidationError

import compilespec
from compilespec import SpecError
from compilespec.core.text.text_file import TextFile
from support.formats import KINDS, REQUIRED, class_with
from support.sweeps import given_samples

pytestmark = pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")


class Type(NamedTuple):
    """A recipe, so that a class can be made again with one part changed."""

    shape: str
    parts: tuple
    kind: str = "settings"  # of a section's class


SCALARS = {
    "bool": bool,
    "int": int,
    "natural": Annotated[int, Field(ge=0)],
    "even": Annotated[int, Field(multiple_of=2)],
    "float": float,
    "small": Annotated[int | float, Field(le=2)],
    "str": str,
    "flag or count": int | bool,
    "flag or text": bool | str,
    "speed": Literal["slow", "fast"],
    "speeds": Literal["slow", "fast", "on"],
    "flag or speed": bool | Literal["slow", "fast"],
    "level": enum.IntEnum("Level", "LOW HIGH"),
    "levels": enum.IntEnum("Level", "LOW MIDDLE HIGH"),
    "mode": enum.Enum("Mode", {"LOW": (0, 1), "HIGH": "fast"}),
    "duration": timedelta,
    "short": Annotated[timedelta, Field(le=timedelta(seconds=2))],
    "size": ByteSize,
    "path": Path,
    "any": Any,
}
VALUES = [0, 1, 2, 3, -1, 1.5, True, False, "slow", "FAST", "on", "NO", "low", "HIGH", "90s", "1KiB", "1", ""]
WRAPPERS = {
    "optional": lambda item: item | None,
    "tuple": lambda item: tuple[item, ...],
    "sequence": lambda item: Sequence[item],
    "collection": lambda item: Collection[item],
    "map": lambda item: Mapping[str, item],
    "numbered": lambda item: dict[int, item],
}
scalars = st.sampled_from(sorted(SCALARS)).map(lambda name: Type(name, ()))
kinds = st.sampled_from(KINDS)
types = st.recursive(
    scalars,
    lambda inner: (
        st.builds(Type, st.sampled_from([*WRAPPERS, "section", "section"]), st.tuples(inner), kinds)
        | st.builds(Type, st.sampled_from(["pair", "tagged"]), st.tuples(inner, inner), kinds)
        | st.builds(Type, st.just("set"), st.tuples(scalars))
    ),
    max_leaves=3,
)


def annotation_of(recipe):
    parts = [annotation_of(part) for part in recipe.parts]
    if recipe.shape == "section":
        return class_with(recipe.kind, {"x": (parts[0], REQUIRED), "n": (int, 1)})
    if recipe.shape == "tagged":
        one, other = (
            class_with(recipe.kind, {"kind": (Literal[tag], tag), "x": (part, REQUIRED)}, tag.title())
            for tag, part in zip(("one", "other"), parts, strict=True)
        )
        return one | other
    if recipe.shape in ("pair", "set"):
        return tuple[*parts] if recipe.shape == "pair" else frozenset[parts[0]]
    return WRAPPERS[recipe.shape](parts[0]) if parts else SCALARS[recipe.shape]


def loaded(cls, data):
    try:
        return compilespec.from_dynamic(data, cls=cls)
    except SpecError:
        return None


with warnings.catch_warnings(action="ignore"):
    TAKEN = {
        name: [value for value in VALUES if loaded(cls, {"a": value})]
        for name, annotation in SCALARS.items()
        for cls in [class_with("settings", {"a": (annotation, REQUIRED)})]
    }


def data_of(recipe):
    parts = [data_of(part) for part in recipe.parts]
    match recipe.shape:
        case "optional":
            return st.none() | parts[0]
        case "tuple" | "sequence" | "collection" | "set":
            return st.lists(parts[0], max_size=2)
        case "map" | "numbered":
            return st.dictionaries(st.sampled_from(["1", "2"]), parts[0], max_size=2)
        case "section":
            return st.fixed_dictionaries({"x": parts[0]}, optional={"n": st.sampled_from([None, 1, 2])})
        case "tagged":
            tags = (st.sampled_from([tag, tag.upper()]) for tag in ("one", "other"))
            return st.one_of(
                st.fixed_dictionaries({"kind": tag, "x": x}) for tag, x in zip(tags, parts, strict=True)
            )
        case "pair":
            return st.tuples(*parts).map(list)
    return st.sampled_from(TAKEN[recipe.shape])


def class_of(kind, recipe, default_data, key="a", **attributes):
    annotation = annotation_of(recipe)
    default = loaded(class_with(kind, {"a": (annotation, REQUIRED)}), {"a": default_data})
    assume(default is not None)
    return class_with(kind, {key: (annotation, default.a)}, "Format", bc_version=1, **attributes)


def files_of(recipe):
    return st.fixed_dictionaries({}, optional={"a": st.none() | data_of(recipe)})


def seen(value):
    """What a program finds in its settings, worked out with no help from the package."""
    if dataclasses.is_dataclass(value) or isinstance(value, BaseModel):
        return [seen(each) for name, each in vars(value).items() if not name.startswith("_")]
    if isinstance(value, Mapping):
        return {key: seen(each) for key, each in value.items()}
    if isinstance(value, frozenset):
        return sorted(repr(seen(float(each) if type(each) in (int, ByteSize) else each)) for each in value)
    if isinstance(value, list | tuple):
        return [seen(each) for each in value]
    return (
        ("member", value.name)
        if isinstance(value, enum.Enum)
        else repr(value)
        if isinstance(value, bool)
        else value
    )


@given_samples(kinds, types, st.data(), quick=200, swept=2000)
def test_what_loads_is_saved_whole_and_hashed_by_its_meaning(kind, recipe, data):
    cls = class_of(kind, recipe, data.draw(data_of(recipe)))
    one, other = (loaded(cls, data.draw(files_of(recipe))) for _ in range(2))
    assume(one is not None and other is not None)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, data.draw(st.sampled_from(["a.yaml", "a.json"])))
        compilespec.save(one, path)
        again = compilespec.load(path, cls=cls)
        jsonschema.validate(TextFile.read(path).parse()[0], compilespec.json_schema(cls))
    assert seen(again) == seen(one) == seen(loaded(cls, compilespec.to_dynamic(one)))
    assert compilespec.fingerprint(again) == compilespec.fingerprint(one)
    assert compilespec.fingerprint(one) != compilespec.fingerprint(other) or seen(one) == seen(other)
    assert bool(compilespec.diff(one, other)) <= (
        compilespec.fingerprint(one) != compilespec.fingerprint(other)
    )
    assert compilespec.compat(cls, cls) == []


@given_samples(st.sampled_from(KINDS[2:]), types, st.data(), quick=150, swept=2000)
def test_a_pydantic_class_gets_what_pydantic_gives_it(kind, recipe, data):
    cls, file = class_with(kind, {"a": (annotation_of(recipe), REQUIRED)}), {"a": data.draw(data_of(recipe))}
    ours = loaded(cls, file)
    assume(ours is not None and "None" not in repr(file))  # Our null resets, and removes an entry.
    with contextlib.suppress(ValidationError):  # We take more spellings.
        assert seen(ours) == seen(TypeAdapter(cls).validate_python(file))


@st.composite
def changed(draw, recipe):
    if recipe.parts and draw(st.integers(0, 3)):
        return recipe._replace(parts=(draw(changed(recipe.parts[0])), *recipe.parts[1:]))
    if recipe.shape in WRAPPERS:
        return draw(st.sampled_from([recipe.parts[0], *(recipe._replace(shape=each) for each in WRAPPERS)]))
    return draw(scalars | st.sampled_from([recipe, Type("optional", (recipe,))]))


@given_samples(kinds, types, st.data(), quick=200, swept=2000)
def test_when_the_gate_says_safe_every_old_file_means_the_same(kind, recipe, data):
    default = data.draw(data_of(recipe))
    old, renamed = class_of(kind, recipe, default), {"key": "b", "deprecated": {"a": "b"}}
    new_default = data.draw(st.just(default) | data_of(recipe))
    new = class_of(kind, data.draw(changed(recipe)), new_default, **data.draw(st.sampled_from([{}, renamed])))
    if any(change.breaking for change in compilespec.compat(old, new)):
        return
    for file in data.draw(st.lists(files_of(recipe), min_size=8, max_size=8)):
        with warnings.catch_warnings(record=True, action="always") as caught:
            before = loaded(old, file)
        if before is not None and not caught:  # The gate does not vouch for a value that was warned of.
            assert seen(compilespec.from_dynamic(file, cls=new)) == seen(before)
