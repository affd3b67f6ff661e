import importlib.metadata
from unittest import mock

from compilespec.spec.plug_ins import plug_ins


def test_packages_are_searched_again_only_after_an_install(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    search = mock.Mock(wraps=importlib.metadata.entry_points)
    monkeypatch.setattr(importlib.metadata, "entry_points", search)
    assert plug_ins() == plug_ins() and search.call_count == 1
    (metadata := tmp_path / "late-1.0.dist-info").mkdir()
    (metadata / "entry_points.txt").write_text("[compilespec.backends]\nlate = builtins:object\n")
    assert "late" in plug_ins()
