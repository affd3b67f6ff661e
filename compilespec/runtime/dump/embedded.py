"""The spec that travels inside a dump. Reading it needs no torch, and executes nothing from the file."""

import os
from pathlib import Path

from compilespec.core.declare.dynamic import changed_settings
from compilespec.core.diagnostics import SpecError, error
from compilespec.core.files import StrPath
from compilespec.core.text.writing import to_yaml
from compilespec.model.reader import read_model
from compilespec.spec.compile_spec import CompileSpec

SPEC_KEY = "compilespec.yaml"  # an extra file of a .pt2 archive, a metadata property of an ONNX model


def spec_text(spec: CompileSpec) -> str:
    return to_yaml(changed_settings(spec))


def read_embedded_spec(path: StrPath) -> str:
    """The YAML text of the spec that `dump` put into this .pt2 or .onnx file."""
    file = os.fspath(path)
    is_onnx = file.lower().endswith(".onnx")
    text = _read_from_onnx(file) if is_onnx else read_model(file).extra_files.get(SPEC_KEY)
    if text is None:
        message = "a spec belongs here, but this is a model with no spec in it; only `dump` puts one there"
        hint = "the spec comes first, as in `compilespec validate spec.yaml --model model.pt2`"
        raise SpecError(error("no-embedded-spec", message, hint=hint, file=file))
    return text


def _read_from_onnx(file: str) -> str | None:
    try:
        import onnx
    except ImportError as fault:
        message = "reading the spec in an ONNX file takes the onnx package"
        raise SpecError(error("missing-package", message, hint="pip install onnx", file=file)) from fault
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        if Path(file).exists() and not Path(file).is_file():
            raise OSError("it is not a regular file")
        if Path(file).stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise DecodeError
        model = onnx.load(file, format="protobuf", load_external_data=False)
        if not model.HasField("graph"):
            raise DecodeError
    except (OSError, ValueError) as fault:  # ValueError: a NUL in the path
        message = f"cannot read the model: {getattr(fault, 'strerror', None) or fault}"
        raise SpecError(error("unreadable-model", message, file=file)) from fault
    except DecodeError as fault:
        raise SpecError(
            error("damaged-model", "this is not an ONNX model, or it is damaged", file=file)
        ) from fault
    # protobuf gives bytes for text that is not UTF-8.
    texts = (entry.value for entry in model.metadata_props if entry.key == SPEC_KEY)
    return next((text for text in texts if isinstance(text, str)), None)
