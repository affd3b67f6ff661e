"""A pydantic class keeps its own ways. `model_validate` of the same data is the judge."""

import copy
import dataclasses
import enum
import json
from typing import Annotated, Literal, NamedTuple, TypedDict

import numpy as np
import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field, field_validator, model_validator

import compilespec
from compilespec import CompileSpec, Settings, SpecWarning
from support.faults import brief, faults, refusal
from support.formats import class_with

pytestmark = pytest.mark.filterwarnings("error::compilespec.SpecWarning")


class Level(enum.Enum):
    LOW = 1
    HIGH = 2


class Cache(BaseModel):
    share: float = Field(0.9, gt=0, le=1, description="Of the free memory.")
    blocks: Annotated[int, pydantic.AfterValidator(lambda count: 2 * count)] = 1
    hidden: int = Field(1, exclude=True)


class Greedy(BaseModel):
    kind: Literal["greedy"] = "greedy"
    width: int = 1


class Beam(BaseModel):
    kind: Literal["beam"] = "beam"
    width: int = 4


class Plugins(BaseModel, extra="allow"):
    name: str = ""


class Args(BaseModel, arbitrary_types_allowed=True, str_strip_whitespace=True):
    model: str = ""
    parallel: int = Field(1, validation_alias=AliasChoices("tp_size", "tensor_parallel_size"))
    rank: int = Field(0, validation_alias=AliasPath("world", "rank"))
    sizes: list[int] = []
    mask: int = 0
    dtype: np.dtype | None = None
    cache: Cache = Cache(share=0.5)
    decode: Greedy | Beam = Field(Greedy(), discriminator="kind")
    plugins: Plugins | None = None
    by_level: dict[Level, int | None] = {}
    port: int = 0
    tokens: int = Field(default_factory=lambda data: 8 * data["parallel"])
    _seen: list = pydantic.PrivateAttr(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def former_keys(cls, data):
        if "url" in data:
            data["model"], data["port"] = data.pop("url").split(":")
        return data

    @field_validator("sizes", mode="before")
    @classmethod
    def split(cls, value):
        return value.split(",") if isinstance(value, str) else value

    @field_validator("mask", mode="before")
    @classmethod
    def from_hex(cls, value):
        return int(value, 16) if isinstance(value, str) else value

    @field_validator("dtype", mode="before")
    @classmethod
    def by_name(cls, value):
        return value and np.dtype(value)

    @model_validator(mode="after")
    def count(self):
        self._seen.append(self.parallel)
        return self


@pytest.mark.parametrize(
    "data",
    [
        {},
        {"model": " a ", "tensor_parallel_size": 2},
        {"tp_size": 2, "tokens": 16},
        {"url": "host:80"},
        {"sizes": "1,2", "mask": "10", "dtype": "float16"},
        {"cache": {"blocks": 3, "hidden": 2}},
        {"decode": {"kind": "beam"}},
        {"plugins": {"my-key": {"a": None}, "name": "x"}},
        {"by_level": {1: None, 2: 3}},
    ],
    ids=str,
)
def test_what_loads_is_what_model_validate_gives_and_is_saved_whole(data, write, tmp_path):
    expected, loaded = (
        Args.model_validate(copy.deepcopy(data)),
        compilespec.load(write(json.dumps(data)), cls=Args),
    )
    assert loaded == expected and loaded.model_fields_set == expected.model_fields_set
    assert (compilespec.fingerprint(loaded) == compilespec.fingerprint(Args())) == (not data)
    compilespec.save(loaded, tmp_path / "out.yaml")
    assert compilespec.diff(compilespec.load(tmp_path / "out.yaml", cls=Args), expected) == []


def test_an_alias_may_be_a_path(write):
    assert compilespec.load(write("world: {rank: 3}"), cls=Args).rank == 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("modle: a", ("unknown-key", "modle")),
        ("cache: {shrae: 1}", ("unknown-key", "cache.shrae")),
        ("parallel: 2", ("unknown-key", "parallel")),
        ("tp_size: 1\ntensor-parallel-size: 2", ("duplicate-key", "tensor-parallel-size")),
        ("mask: true", ("wrong-type", "mask")),
        ("sizes: [1, true]", ("wrong-type", "sizes[1]")),
        ("cache: {share: 2}", ("bad-value", "cache.share")),
        ("decode: {width: 8}", ("missing-key", "decode.kind")),
        ("decode: {kind: baem}", ("bad-value", "decode.kind")),
        ("url: 1", ("bad-value", "")),
    ],
)
def test_what_pydantic_would_overlook_or_refuse_is_a_fault(write, text, expected):
    assert brief(faults(write(text), Args)) == [expected]


def test_our_spellings_reach_past_its_validators(write):
    with pytest.warns(SpecWarning, match="port: expected a number"):
        loaded = compilespec.load(write("port: '80'\nby_level: {high: 1}\ndecode: {kind: Beam}"), cls=Args)
    assert (loaded.port, loaded.by_level, loaded.decode) == (80, {Level.HIGH: 1}, Beam())
    assert compilespec.load(None, cls=Args, overrides=["decode.width=2"]).decode == Greedy(width=2)
    assert compilespec.load(None, cls=Args, env_prefix="A", env={"A_TENSOR_PARALLEL_SIZE": "2"}).tokens == 16


def test_a_key_is_not_lost_in_a_section_that_a_validator_makes_or_renames(write):
    class Outer(BaseModel):
        made: Cache | None = None
        renamed: Cache | None = None

        @field_validator("made", mode="before")
        @classmethod
        def make(cls, value):
            return Cache(**value)

        @field_validator("renamed", mode="before")
        @classmethod
        def rename(cls, value):
            return {key.replace("fraction", "share"): each for key, each in value.items()}

    assert brief(faults(write("made: {shrae: 1}"), Outer)) == [("unknown-key", "made.shrae")]
    assert compilespec.load(write("renamed: {fraction: 1}"), cls=Outer).renamed.share == 1


def test_a_function_may_choose_the_member_of_a_union(write):
    chooser = pydantic.Discriminator(lambda value: "wide" if value["width"] > 1 else "narrow")
    wide, narrow = (class_with("model", {"width": (int, 1)}, name) for name in ("Wide", "Narrow"))
    members = Annotated[narrow, pydantic.Tag("narrow")] | Annotated[wide, pydantic.Tag("wide")]
    for kind in "dataclass", "model":
        cls = class_with(kind, {"a": (Annotated[members, chooser] | None, None)})
        assert compilespec.load(write("a: {width: 2}"), cls=cls).a == wide(width=2)


def test_true_is_no_number_inside_any_type(write):
    class Pair(NamedTuple):
        size: int

    class Entry(TypedDict):
        size: int

    found = faults(
        write("a: [true]\nb: {size: true}"), class_with("dataclass", {"a": (Pair, None), "b": (Entry, None)})
    )
    assert brief(found) == [("wrong-type", "a[0]"), ("wrong-type", "b.size")]


class Job(Settings):
    bc_version = 2
    migrations = {1: lambda old: old.move("size", "size", lambda size: 10 * size)}  # noqa: RUF012

    size: int = 0
    token: pydantic.SecretStr | None = None


@pydantic.dataclasses.dataclass
class Engine:
    compile: CompileSpec


@dataclasses.dataclass
class Plain:
    compile: CompileSpec


class Server(BaseModel):
    compile: CompileSpec
    more: list[CompileSpec] = []
    engine: Engine
    plain: Plain
    profile: compilespec.Profile
    job: Job
    either: CompileSpec | int | None = 3


def test_settings_round_trip_through_pydantics_own_methods(tmp_path):
    profile = {"input_sets": [[{"dtype": "int64", "shape": [1, "n"]}]], "backend_options": {"a": {"b": 1}}}
    spec = CompileSpec.from_dynamic(
        {"backend": "x", "fusion": {"blocklist": ["aten::add"]}, "profiles": [profile]}
    )
    server = Server(
        compile=spec,
        more=[spec],
        engine=Engine(spec),
        plain=Plain(spec),
        profile=spec.profiles[0],
        job=Job(size=3),
    )
    assert server.model_dump()["more"] == [spec.to_dynamic()]
    assert (
        Server.model_validate(server.model_dump())
        == Server.model_validate_json(server.model_dump_json())
        == server
    )
    assert Server.model_validate({**server.model_dump(), "job": {"size": 3}}).job.size == 30
    compilespec.save(server, tmp_path / "out.yaml")
    assert compilespec.load(tmp_path / "out.yaml", cls=Server) == server == copy.deepcopy(server)
    assert "backend" in json.dumps(Server.model_json_schema())
    with pytest.raises(pydantic.ValidationError, match="did you mean 'lazy'"):
        Engine({"backend": "x", "lzay": True})
    assert "abc" not in server.model_copy(update={"job": Job(token="abc")}).model_dump_json()


def test_a_subclass_adds_a_version_to_another_packages_class():
    class Later(Engine):
        bc_version = 2
        migrations = {1: lambda old: old.move("spec", "compile")}  # noqa: RUF012

    assert compilespec.from_dynamic({"spec": {"backend": "x"}}, cls=Later) == Later(CompileSpec(backend="x"))
    assert refusal(compilespec.from_dynamic, {"bc_version": 3}, cls=Later)[0].code == "unsupported-version"
