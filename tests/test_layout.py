"""What import-linter's contracts cannot say."""

import graphlib
import re
from collections import Counter

import pytest

from support.faults import ROOT

SOURCE = ROOT / "compilespec"


def test_there_is_no_import_circle_among_any_modules():
    graph = pytest.importorskip("grimp").build_graph("compilespec", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


def test_torchs_private_modules_are_named_in_one_file():
    private = re.compile(r"\btorch(?!\.ops\.)(\.\w+)*\._[a-z]|from torch[\w.]* import .*\b_[a-z]")
    quoted = re.compile(r'"torch\._(utils|tensor)\.\w+"')  # names in a pickle, which nothing imports
    users = [
        path.name for path in SOURCE.rglob("*.py") if private.search(quoted.sub("", path.read_text("utf-8")))
    ]
    assert users == ["private.py"]


def test_no_package_is_a_quarter_of_the_source():
    lines = Counter()
    for path in SOURCE.rglob("*.py"):
        lines[path.relative_to(SOURCE).parts[0]] += len(path.read_text("utf-8").splitlines())
    assert max(lines.values()) < lines.total() / 4, lines
