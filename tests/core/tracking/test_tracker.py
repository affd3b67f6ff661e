import copy
import dataclasses
import functools
import json
import logging
import pickle
import pprint
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pydantic
import pytest

import compilespec
from compilespec import CompileSpec, Settings, SpecError, SpecWarning, setting, track


@dataclasses.dataclass
class PlainPool:
    size: int = 1
    queue: int = 8

    @property
    def capacity(self):
        return self.size + self.queue

    def check(self):
        return [] if self.size <= self.queue else [compilespec.error("short", "too short", "queue")]


@dataclasses.dataclass
class Plain:
    replicas: int = 1
    pool: PlainPool = dataclasses.field(default_factory=PlainPool)
    gpus: list[int] = dataclasses.field(default_factory=list)
    pools: list[PlainPool] = dataclasses.field(default_factory=list)
    options: dict[str, int] = dataclasses.field(default_factory=dict)


class ModelPool(pydantic.BaseModel):
    size: int = 1
    queue: int = 8

    @functools.cached_property
    def capacity(self):
        return self.size + self.queue


class Model(pydantic.BaseModel):
    replicas: int = 1
    pool: ModelPool = ModelPool()
    gpus: list[int] = []
    pools: list[ModelPool] = []
    options: dict[str, int] = {}


class OwnPool(Settings):
    size: int = 1
    queue: int = 8

    @property
    def capacity(self):
        return self.size + self.queue


class Own(Settings):
    replicas: int = 1
    pool: OwnPool = OwnPool()
    gpus: tuple[int, ...] = ()
    pools: tuple[OwnPool, ...] = ()
    options: Mapping[str, int] = setting({})


FILE = """
    replicas: 4
    pool:
      size: 2
      queue: 9
    gpus: [0, 1]
    pools:
      - {size: 3, queue: 5}
      - {size: 4}
    options:
      a: 1
      b: 2
"""
EVERYTHING = {"replicas", "pool.size", "pool.queue", "gpus", "pools", "options.a", "options.b"}


@pytest.fixture(params=[Plain, Model, Own])
def settings(request, write):
    return compilespec.load(write(FILE), cls=request.param)


def unread(tracked):
    return {row.path for row in tracked.report if row.status == "no-effect"}


def test_what_nobody_read_is_an_error_on_its_line(settings):
    with pytest.raises(SpecError) as refusal, track(settings, strict=True) as tracked:
        own = tracked.settings
        assert (own.pool.size, own.gpus[0], own.pools[0].size, own.options["a"]) == (2, 0, 3, 1)
    assert {(each.code, each.path, each.line) for each in refusal.value.diagnostics} == {
        ("no-effect", "replicas", 1),
        ("no-effect", "pool.queue", 4),
        ("no-effect", "gpus[1]", 5),
        ("no-effect", "pools[0].queue", 7),
        ("no-effect", "pools[1]", 8),
        ("no-effect", "options.b", 11),
    }
    assert isinstance(tracked.report, compilespec.Report)
    assert tracked.report["pool.size"].status == "passed"


def test_reading_everything_in_the_usual_ways_leaves_nothing(settings):
    with track(settings, strict=True) as tracked:
        own = tracked.settings
        assert (lambda a, b: a + b)(**own.options) == 3
        assert [each.capacity for each in (own.pool, *own.pools)] == [11, 8, 12]
        assert (len(own.gpus), own.replicas) == (2, 4)
    assert {row.status for row in tracked.report} == {"passed"}


def test_looking_at_the_settings_is_no_read(settings, tmp_path, caplog):
    own = (tracked := track(settings)).settings
    assert isinstance(own, type(settings)) and isinstance(own.options, type(settings.options))
    assert own == settings == own and own.pool == settings.pool and own.options == {"a": 1, "b": 2}
    assert (repr(own), f"{own}") == (repr(settings), f"{settings}")
    assert "replicas=4" in pprint.pformat(own, width=10)
    logging.warning("%s %r", own, own.options)
    assert sorted(own.options) == ["a", "b"] and "a" in own.options
    assert compilespec.validate(own) == compilespec.diff(own, settings) == []
    for function in (compilespec.to_dynamic, compilespec.fingerprint, compilespec.show):
        assert function(own) == function(settings)
    compilespec.save(own, tmp_path / "saved.yaml")
    assert compilespec.load(tmp_path / "saved.yaml", cls=type(settings)) == settings
    assert type(pickle.loads(pickle.dumps(own))) is type(settings)
    assert unread(tracked) == EVERYTHING


def test_copies_and_plain_forms_are_tracked_too(settings):
    own = (tracked := track(settings)).settings
    assert (copy.deepcopy(own).replicas, copy.copy(own.pool).size, vars(own)["pool"].queue) == (4, 2, 9)
    assert unread(tracked) == {"gpus", "pools", "options.a", "options.b"}
    data = own.model_dump() if isinstance(own, Model) else dataclasses.asdict(own)
    assert json.loads(json.dumps(data, default=dict)) == json.loads(
        json.dumps(compilespec.to_dynamic(settings))
    )
    assert unread(tracked) == set()


def test_confirming(settings):
    with pytest.warns(SpecWarning) as caught, track(settings) as tracked:
        tracked.confirm("replicas", 2, "two cores")
        tracked.confirm("pool", {"size": 2, "queue": 9})
        tracked.confirm("gpus", (0, 1))
        tracked.confirm("pools[1].size", 1)
        with pytest.raises(SpecError, match="did you mean 'replicas'"):
            tracked.confirm("replica", 1)
    rows = {row.path: (row.status, row.actual) for row in tracked.report}
    assert rows["replicas"] == ("substituted", 2) and rows["pools[1].size"] == ("substituted", 1)
    assert rows["pool.queue"] == ("confirmed", 9) and rows["gpus"] == ("confirmed", [0, 1])
    assert rows["pools[0]"][0] == "no-effect"
    first = caught[0].message.diagnostic
    assert (first.code, first.line) == ("substituted", 1) and "two cores" in first.message


def test_changes_reach_the_real_object_and_an_unread_value_that_is_replaced_is_substituted(write):
    settings = compilespec.load(write(FILE), cls=Plain)
    own = (tracked := track(settings)).settings
    own.replicas, own.pool.size = 1, own.pool.size * 2
    assert own.options.pop("a") == 1
    own.gpus.append(2)
    assert (settings.replicas, settings.pool.size, settings.options, settings.gpus) == (
        1,
        4,
        {"b": 2},
        [0, 1, 2],
    )
    assert own.replicas == 1
    statuses = [tracked.report[path].status for path in ("replicas", "pool.size", "options.a", "options.b")]
    assert statuses == ["substituted", "passed", "passed", "no-effect"]


def test_only_what_the_user_set_counts(write):
    assert unread(track(compilespec.load(write("replicas: 1"), cls=Own))) == {"replicas"}
    assert unread(track(Plain(pool=PlainPool(size=2)))) == {"pool.size"}
    assert track(Own()).report == ()


def test_a_setting_counts_through_a_value_that_is_derived_from_it(write):
    @dataclasses.dataclass
    class Cache:
        block_size: int = 16
        swap: int = 0
        blocks: int | None = None

        def __post_init__(self):
            self.blocks = self.blocks or 4096 // self.block_size

    tracked = track(compilespec.load(write("{block_size: 32, swap: 1}"), cls=Cache))
    assert unread(tracked) == {"block_size", "swap"}
    assert tracked.settings.blocks == 128
    assert unread(tracked) == {"swap"}


class Convert(Settings):
    kind: Literal["convert"] = "convert"
    opset: int = 17


class Prune(Settings):
    kind: Literal["prune"] = "prune"


class Pipeline(Settings):
    passes: tuple[Convert | Prune, ...] = ()
    tags: frozenset[str] = frozenset()
    token: pydantic.SecretStr | None = None


def test_a_tag_is_read_with_its_section_and_a_secret_is_not_shown():
    data = {
        "passes": [{"kind": "prune"}, {"kind": "convert", "opset": 18}],
        "tags": ["a"],
        "token": "hunter2",
    }
    tracked = track(Pipeline.from_dynamic(data))
    assert [isinstance(each, Prune) for each in tracked.settings.passes] == [True, False]
    assert "a" in tracked.settings.tags
    tracked.confirm("token", "swordfish")
    assert unread(tracked) == {"passes[1].opset"} and tracked.report["token"].status == "substituted"
    assert "hunter2" not in repr(tracked.report) and "swordfish" not in repr(tracked.report)


def test_reads_from_many_threads_all_count():
    tracked = track(Own(options={f"key{n}": n for n in range(500)}))

    def read(n):
        return tracked.settings.options[f"key{n}"], n % 100 or len(tracked.report)

    with ThreadPoolExecutor(8) as pool:
        assert [value for value, _ in pool.map(read, range(1, 500))] == list(range(1, 500))
    assert unread(tracked) == {"options.key0"}


def test_an_exception_in_the_block_is_not_hidden(settings):
    with pytest.raises(ZeroDivisionError), track(settings, strict=True):
        _ = 1 / 0


PROFILES = """
    backend: eager
    replicas: 2
    precision: {compute: float16, clip: true}
    profiles:
      - name: small
        replicas: 3
        input_sets: [[{dtype: float32, shape: [1]}]]
      - name: large
        precision: {compute: bfloat16}
"""


def test_a_profiles_reads_count_where_each_value_is_written(write):
    tracked = track(compilespec.load(write(PROFILES)))
    large = tracked.settings.for_profile("large")
    assert isinstance(large, CompileSpec)
    assert (large.backend, large.replicas, large.precision.compute) == ("eager", 2, "bfloat16")
    assert tracked.settings.value_in_force(0, "precision", "clip")
    assert unread(tracked) == {
        "precision.compute",
        "profiles[0].name",
        "profiles[0].replicas",
        "profiles[0].input_sets[0]",
    }


def test_for_profile_takes_a_name_and_keeps_origins(write):
    spec = compilespec.load(write(PROFILES))
    large = spec.for_profile("large")
    assert large == spec.for_profile(1) == spec.for_profile(-1)
    paths = ("replicas", "precision.compute", "precision.clip", "profiles[0].name")
    assert [large.origin_of(path).line for path in paths] == [2, 9, 3, 8]
    assert [(each.path, each.line) for each in compilespec.validate(large)][:1] == [("precision.clip", 3)]
    with pytest.raises(SpecError, match="did you mean 'large'"):
        spec.for_profile("larg")


def test_a_changed_copy_is_tracked_and_replaces_nothing(write):
    tracked = track(compilespec.load(write("{backend: eager, replicas: 4, lazy: true}")))
    changed = dataclasses.replace(tracked.settings, lazy=False)
    assert (changed.backend, changed.lazy) == ("eager", False) and isinstance(changed, CompileSpec)
    assert unread(tracked) == {"replicas", "lazy"}
    tracked = track(Plain(replicas=2))
    copy.deepcopy(tracked.settings).replicas = 1
    assert tracked.settings.replicas == 2 and tracked.report["replicas"].status == "passed"


def test_a_setting_with_an_alias_is_confirmed_by_its_attribute():
    class Aliased(pydantic.BaseModel):
        workers: int = pydantic.Field(1, alias="numWorkers")

    (tracked := track(Aliased(numWorkers=3))).confirm("workers", 3)
    assert tracked.report["numWorkers"].status == "confirmed"


def test_a_computed_field_in_a_dump_reads_what_it_is_made_from():
    class Cache(pydantic.BaseModel):
        blocks: int = 1
        block_size: int = 16
        swap: bool = False

        @pydantic.computed_field(alias="totalSize")
        @functools.cached_property
        def total(self) -> int:
            return self.blocks * self.block_size

    class Engine(pydantic.BaseModel):
        caches: list[Cache] = []
        shards: int = 1
        seed: int = 0

        @pydantic.computed_field
        @property
        def is_sharded(self) -> bool:
            return self.shards > 1

    data = {"caches": [{"blocks": 2, "block_size": 8, "swap": True}], "shards": 2, "seed": 1}
    tracked = track(compilespec.from_dynamic(data, cls=Engine))
    dump = tracked.settings.model_dump(by_alias=True)
    assert (dump["is_sharded"], dump["caches"][0]["totalSize"]) == (True, 16)
    assert unread(tracked) == {"caches[0].swap", "seed"}
