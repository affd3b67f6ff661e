"""Whether files written for one schema keep working, and keep their meaning, under another."""

from collections.abc import Mapping

from compilespec.core.compat.changes import Change, SchemaDiff
from compilespec.core.declare.schema_reading import Schema
from compilespec.core.declare.types import section_of
from compilespec.core.diagnostics import SpecError, error
from compilespec.core.files import StrPath
from compilespec.core.settings import json_schema
from compilespec.core.text.text_file import TextFile

__all__ = ["Change", "compare"]

Format = type | Mapping[str, object] | StrPath


def compare(old: Format, new: Format) -> list[Change]:
    """Lists the changes between two formats. If `new` is a class, its migrations are tried on each break."""
    before, after = _read_schema(old), _read_schema(new)
    try:
        found = list(SchemaDiff(before, after).of_roots())
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as fault:
        message = f"these are not two schemas as compilespec generates them ({fault!r})"
        raise SpecError(error("bad-schema", message)) from None
    if not isinstance(new, type) or section_of(new).is_foreign:
        return list(dict.fromkeys(change for change, _ in found))
    from compilespec.core.compat.trials import Trials

    return list(dict.fromkeys(Trials(section_of(new), before, after).with_coverage(found)))


def _read_schema(source: Format) -> Schema:
    if isinstance(source, type):
        return json_schema(source)
    schema, name = (
        (dict(source), None)
        if isinstance(source, Mapping)
        else (TextFile.read(source).parse()[0], str(source))
    )
    if "properties" not in schema or schema.get("type") != "object":
        hint = "`compilespec schema` and `json_schema()` make one; `compilespec diff` compares specs"
        raise SpecError(
            error("bad-schema", "this is not the schema of a settings class", hint=hint, file=name)
        )
    return schema
