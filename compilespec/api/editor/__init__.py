"""The JSON Schema that an editor uses for a spec.

The plain schema describes the format, for the compatibility gate. This one also takes every spelling that
`load` does, and knows one backend and one model. It flags only what `validate` refuses.
"""

from compilespec.api.editor.backends import add_backend
from compilespec.api.editor.models import add_model, add_ops
from compilespec.api.editor.spellings import with_spellings
from compilespec.core.declare.schema_reading import Schema
from compilespec.core.settings import json_schema
from compilespec.model.graph import Model
from compilespec.spec.compile_spec import CompileSpec


def editor_schema(backend: str | None, model: Model | None) -> Schema:
    schema = with_spellings(json_schema(CompileSpec))
    del schema["if"], schema["else"]  # A fragment has no backend.
    del schema["x-compilespec"]  # It is no description of the format.
    schema["patternProperties"]["^_(bc_version|object)$"] = {}  # Glow's documents load as specs.
    add_backend(schema, backend)
    add_ops(schema, model)
    if model is not None:
        add_model(schema, model)
    return schema
