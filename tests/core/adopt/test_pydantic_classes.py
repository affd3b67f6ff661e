"""A pydantic class keeps its own ways. `model_validate` of the same data is the judge."""

import copy
import dataclasses
import enum
import json
from typing import Annotated, ClassVar, Literal, NamedTuple, NotRequired

import numpy as np
import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field, field_validator, model_validator
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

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
        {"world": {"rank": 3}},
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
    assert compilespec.from_dynamic(compilespec.to_dynamic(loaded), cls=Args).rank == expected.rank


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


class Auth(BaseModel):
    user: str = ""
    key: pydantic.SecretStr | None = None


class Login(TypedDict):
    user: str
    key: pydantic.SecretStr
    mask: "NotRequired[Tensor]"  # noqa: F821


class Client(BaseModel):
    auth: Auth | None = None
    token: pydantic.SecretStr = "unchecked"

    @field_validator("auth", mode="before")
    @classmethod
    def from_text(cls, value):
        if str(value).startswith("!"):
            raise ValueError(f"cannot read {value} at all")
        return dict(zip(("user", "key"), value.split(":"), strict=True)) if isinstance(value, str) else value


def test_a_secret_that_a_validator_makes_or_quotes_stays_one(write, tmp_path):
    holder = class_with("dataclass", {"auth": (Login | None, None)})
    for cls, text in (Client, "auth: me:hunter2"), (holder, "auth: {user: me, key: hunter2}"):
        with pytest.warns(SpecWarning, match="auth.key: a secret is never written"):
            compilespec.save(compilespec.load(write(text), cls=cls), tmp_path / "out.yaml")
        assert (tmp_path / "out.yaml").read_text() == "auth:\n  user: me\n"
    assert "hunter2" not in str(faults(write("auth: '!hunter2'"), Client)[0])
    assert "unchecked" not in f"{compilespec.show(Client())} {compilespec.json_schema(Client)}"


def test_a_root_model_and_a_typed_dict_hide_nothing(write):
    class Entry(TypedDict, total=False):
        size: int

    class Holder(BaseModel):
        specs: pydantic.RootModel[dict[str, CompileSpec]] | None = None
        caches: pydantic.RootModel[list[Cache]] | None = None
        entry: Entry = {}

    assert brief(faults(write("caches: [{shrae: 1}]\nentry: {sise: 1}"), Holder)) == [
        ("unknown-key", "caches[0].shrae"),
        ("unknown-key", "entry.sise"),
    ]
    path = write("specs: {a: {backend: onxruntime}}")
    assert brief(compilespec.validate(path, cls=Holder)) == [("unknown-backend", "specs.a.backend")]
    loaded = compilespec.load(path, cls=Holder)
    assert compilespec.from_dynamic(compilespec.to_dynamic(loaded), cls=Holder) == loaded


def test_a_validator_may_choose_a_subclass(write, tmp_path):
    class Wide(Greedy):
        beams: int = 1

    class Holder(BaseModel):
        decode: Greedy | None = None

        @field_validator("decode", mode="before")
        @classmethod
        def choose(cls, value):
            return Wide(**value)

    loaded = compilespec.load(write("decode: {width: 2}"), cls=Holder, overrides=["decode.beams=3"])
    compilespec.save(loaded, tmp_path / "out.yaml")
    assert compilespec.load(tmp_path / "out.yaml", cls=Holder).decode == Wide(width=2, beams=3)
    assert brief(faults(None, Holder, overrides=["decode.baems=3"])) == [("unknown-key", "decode.baems")]


def test_a_strict_class_takes_what_a_file_can_give(write):
    class Exact(BaseModel, strict=True):
        sizes: tuple[int, ...] = ()
        mode: Literal["a", None] = "a"

    assert compilespec.load(write("sizes: [1]\nmode: null"), cls=Exact) == Exact(sizes=(1,), mode=None)


def test_a_migration_and_the_gate_know_each_name_of_a_key(write):
    class Old(BaseModel, alias_generator=to_camel, populate_by_name=True):
        max_batch: int = 8

    class New(Old):
        bc_version: ClassVar = 2
        migrations: ClassVar = {
            1: lambda old: old.default("max_batch", 8).move("max_batch", "max_batch", lambda n: 2 * n)
        }

    class Narrow(Old, validate_by_name=False, populate_by_name=False):
        pass

    for text in "maxBatch: 2", "max_batch: 2":
        compilespec.upgrade(path := write(text), cls=New)
        assert compilespec.load(path, cls=New).max_batch == 4
    assert [each.path for each in compilespec.compat(Old, Narrow) if each.breaking] == ["maxBatch"]
