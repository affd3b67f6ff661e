"""Short ways to make a build, and to serve it."""

import compilespec
from support.faults import ROOT
from support.launching import spec

MODEL, INPUTS = ROOT / "examples/model.pt2", ROOT / "examples/inputs.npz"


def build(folder, source=MODEL, backend="onnxruntime", *, batches=None, strict=False, **settings):
    compilespec.build(spec(backend, **settings), source, folder, batches=batches, strict=strict)
    return folder


def serve(folder, *overrides, **options):
    return compilespec.launch(compilespec.load(folder, overrides=overrides), **options)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
