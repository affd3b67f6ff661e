import json
import textwrap
from collections.abc import Mapping
from typing import ClassVar

import pytest
from hypothesis import given, strategies as st

import compilespec
from compilespec import CompileSpec, Settings, SpecWarning
from support.faults import ROOT, brief, refusal


class Tls(Settings):
    verify: bool = True
    ca: str = ""


class Step(Settings):
    name: str = ""
    opset: int = 20


class Pool(Settings):
    size: int = 1
    queue: int = 8


def to_2(old):
    old = old.move("threads", "pool.size").move("timeout", "timeout_ms", lambda seconds: seconds * 1000)
    old = old.move("steps[].version", "steps[].opset").drop("colour", "it follows the terminal")
    return old.default("warmups", 0).default("tls.verify", False)


class App(Settings):
    bc_version = 2
    migrations: ClassVar = {1: to_2}

    name: str = ""
    timeout_ms: int = 1000
    warmups: int = 1
    pool: Pool = Pool()
    tls: Tls | None = None
    steps: tuple[Step, ...] = ()
    labels: Mapping[str, str] = {}
    compile: CompileSpec | None = None


pytestmark = pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")


def upgraded(*paths):
    before = [compilespec.load(path, cls=App) for path in paths]
    compilespec.upgrade(paths, cls=App)
    assert [compilespec.load(path, cls=App) for path in paths] == before
    assert compilespec.upgrade(paths, cls=App, check=True) == []
    return [path.read_bytes().decode() for path in paths]


def test_comments_order_anchors_and_pinned_values_stay(write):
    old = """\
        # yaml-language-server: $schema=app.json
        # Owned by the search team.

        # What dashboards call it.
        name:   'a # b'   # quoted
        # Seconds.
        timeout: 5  # generous
        pool:
            queue: 8  # pinned at its default
        # One for each core.
        threads: 4
        # Only the old terminal had it.
        colour: red  # loud

        steps:
          # The first.
          - &first {name: a, version: 11}
          - *first  # again
          - <<: *first
            name: c  # a variation
        labels:
            note: |
                # no comment
        # The end.
        """
    new = """\
        # yaml-language-server: $schema=app.json
        # Owned by the search team.

        bc_version: 2
        # What dashboards call it.
        name:   'a # b'   # quoted
        # Seconds.
        timeout_ms: 5000  # generous
        pool:
            queue: 8  # pinned at its default
            # One for each core.
            size: 4
        # Only the old terminal had it.
        # loud

        steps:
          # The first.
          - &first {name: a, opset: 11}
          - *first  # again
          - <<: *first
            name: c  # a variation
        labels:
            note: |
                # no comment
        warmups: 0
        # The end.
        """
    assert upgraded(write(old)) == [textwrap.dedent(new)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_encoding_and_line_ends_stay(write, encoding):
    path = write("bc_version: 1  # caf\xe9\r\nwarmups: 2\r\n".encode(encoding))
    compilespec.upgrade(path, cls=App)
    assert path.read_bytes() == "bc_version: 2  # caf\xe9\r\nwarmups: 2\r\n".encode(encoding)


def test_json_keeps_its_order_and_indentation(write):
    [text] = upgraded(write(json.dumps({"threads": 2, "name": "x"}, indent=4), "app.json"))
    assert (
        text == json.dumps({"bc_version": 2, "pool": {"size": 2}, "name": "x", "warmups": 0}, indent=4) + "\n"
    )


def test_an_old_default_is_written_only_where_no_layer_gives_a_value(write):
    base, child = write("name: base\n", "base.yaml"), write("extends: base.yaml\ntls: {ca: x}\n")
    assert upgraded(child, base) == [
        "bc_version: 2\nextends: base.yaml\ntls: {ca: x, verify: false}\n",
        "bc_version: 2\nname: base\nwarmups: 0\n",
    ]


def test_a_fragment_does_not_get_a_default_that_would_beat_another_base(write):
    base, fragment = write("warmups: 7\n", "base.yaml"), write("threads: 2\n", "gpu.yaml")
    both, alone = write("extends: [base.yaml, gpu.yaml]\n"), write("extends: gpu.yaml\n", "alone.yaml")
    with pytest.warns(SpecWarning, match="default-withheld"):
        compilespec.upgrade([base, fragment, both, alone], cls=App)
    assert [compilespec.load(path, cls=App).warmups for path in (both, alone)] == [7, 0]


def test_if_any_file_would_change_its_meaning_none_is_written(write):
    base, fragment = write("warmups: 7\n", "base.yaml"), write("threads: 2\n", "gpu.yaml")
    files = [
        base,
        fragment,
        write("extends: [base.yaml, gpu.yaml]\n"),
        write("bc_version: 2\nextends: gpu.yaml\n", "new.yaml"),
    ]
    before = [path.read_bytes() for path in files]
    assert ("cannot-migrate", "warmups") in brief(refusal(compilespec.upgrade, files, cls=App))
    assert [path.read_bytes() for path in files] == before


def test_a_faulty_file_is_not_stamped_as_current(write):
    path = write("threads: many\n")
    assert brief(refusal(compilespec.upgrade, path, cls=App)) == [("wrong-type", "pool.size")]
    assert path.read_text() == "threads: many\n"


def test_a_current_file_and_a_glow_document_are_untouched(write):
    glow = (ROOT / "examples/glow.json").read_bytes()
    paths = [write(b"backend:   eager"), write(glow, "glow.json")]
    with pytest.warns(SpecWarning, match="convert"):
        assert compilespec.upgrade(paths) == []
    assert [path.read_bytes() for path in paths] == [b"backend:   eager", glow]


def test_a_nested_glow_document_stays_as_it_is(write):
    glow = "compile: {_bc_version: 0, _object: {lazyCompile: true}}\n"
    assert upgraded(write(f"{glow}warmups: 1\n")) == [f"bc_version: 2\n{glow}warmups: 1\n"]


def test_a_nested_format_is_upgraded_in_a_current_file(write):
    class Fleet(Settings):
        apps: tuple[App, ...] = ()

    path = write("apps:\n- threads: 2  # two\n- bc_version: 2\n")
    assert compilespec.upgrade(path, cls=Fleet) == [path]
    assert (
        path.read_text()
        == "apps:\n- bc_version: 2\n  pool:\n    size: 2  # two\n  warmups: 0\n- bc_version: 2\n"
    )


ENTRIES = [
    [
        "name: x",
        "name: >-\n  folded\n  text",
        "name: 'two\n  lines'",
        "name:",
        "name: >\n  a\n\n  b",
        "name: x\t",
    ],
    ["threads: 2", "threads: null", "threads:"],
    ["timeout: 0x10", "timeout: &t 3"],
    ["warmups: 7", "warmups: null", "warmups: ~"],
    ["pool: {queue: 2}", "pool:\n   queue: 2", "pool: {\n  queue: 3,  # inner\n}", "pool:"],
    ["tls: null", "tls: {}", "tls:\n  ca: x", "tls: {verify: null}"],
    ["steps: []", "steps:\n- version: 9\n- {}", "steps: [\n  {version: 1},  # inner\n  {name: b}\n]"],
    ["colour: red", "colour:\n  - a  # inner\n  - b"],
    ["labels: {a: b}", "labels: {a: , b: c}", "labels:\n  a: |+\n    kept\n", "labels:\n  'a: b': \"#\""],
]


@st.composite
def old_files(draw):
    lines = []
    for index, spellings in enumerate(draw(st.lists(st.sampled_from(ENTRIES), min_size=1, unique_by=id))):
        first, newline, rest = draw(st.sampled_from(spellings)).partition("\n")
        beside = "" if "'two" in first else draw(st.sampled_from(["", f"  # beside {index}"]))
        lines += [
            *draw(st.sampled_from([[], [f"# above {index}"], ["", f"# after a gap {index}"]])),
            first + beside + newline + rest,
        ]
    return "\n".join(lines) + "\n"


@given(old_files(), old_files())
def test_any_two_layers_keep_their_meaning_and_every_comment(tmp_path_factory, base, child):
    folder, texts = tmp_path_factory.mktemp("layers"), [base, f"extends: base.yaml\n{child}"]
    paths = [folder / "base.yaml", folder / "child.yaml"]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)

    def comments(text):
        return sorted(line.partition("# ")[2] for line in text.splitlines() if "# " in line)

    assert [comments(text) for text in upgraded(*paths)] == [comments(text) for text in texts]


def test_merge_keys_stay_while_they_can(write):
    text = "labels: &a {name: x}\npool: &unused {queue: 2}\n"
    text += "steps:\n- &b {version: 9}\n- {<<: [*a, *b]}\n- {<<: *a, version: 1}\n"
    assert upgraded(write(text)) == [f"bc_version: 2\n{text.replace('version', 'opset')}warmups: 0\n"]


def test_a_commented_out_entry_stays_with_its_list(write):
    text = "steps:\n  - {}\n  # - {name: b}\n"
    assert upgraded(write(text)) == [f"bc_version: 2\n{text}warmups: 0\n"]
