"""Glow's wire format: every object is `{"_bc_version": 0, "_object": {...}}`."""

from collections.abc import Mapping
from typing import Any, Self

from compilespec.core.declare.forms import Form, Section
from compilespec.core.diagnostics import Diagnostic, at, error, has_errors, quoted, warning
from compilespec.core.keypath import KeyPath, parse_path
from compilespec.core.load.checking.validation import validated
from compilespec.core.load.origins import Source
from compilespec.core.settings import Settings
from compilespec.core.suggest import did_you_mean

_ENVELOPE_KEYS = ("_bc_version", "_object")


class GlowDocument(Settings):
    bc_version = 0

    def to_dynamic(self) -> dict[str, Any]:
        """The document as Glow writes it."""
        values = ((name, getattr(self, name)) for name in self._section.fields)
        return {
            "_bc_version": 0,
            "_object": {name: _wire(value) for name, value in values if value is not None},
        }

    @classmethod
    def json_schema(cls) -> dict[str, Any]:
        schema = super().json_schema()
        dialect, definitions = schema.pop("$schema"), schema.pop("$defs", {})
        enveloped = {name: _envelope_schema(definition) for name, definition in definitions.items()}
        return {"$schema": dialect, **_envelope_schema(schema), **({"$defs": enveloped} if enveloped else {})}

    @classmethod
    def _decode(cls, data: Any) -> tuple[Self | None, list[Diagnostic]]:
        reader = _Unwrapper()
        bare = reader.unwrap(data, cls._section.form, ())
        document, faults, _ = validated(cls._section.form, bare, Source(()))
        for fault in faults:
            path = wire_path(parse_path(fault.path))
            if not any(path[:length] in reader.refused for length in range(len(path) + 1)):
                reader.diagnostics.append(at(path, fault))
        return None if has_errors(reader.diagnostics) else document, reader.diagnostics


def wire_path(path: KeyPath) -> KeyPath:
    """A path of fields and indices, as it runs through the envelopes."""
    return tuple(each for step in path for each in (("_object", step) if isinstance(step, str) else (step,)))


class _Unwrapper:
    def __init__(self) -> None:
        self.diagnostics: list[Diagnostic] = []
        self.refused: set[KeyPath] = set()

    def unwrap(self, value: Any, form: Form, path: KeyPath) -> Any:
        if form.section is not None:
            return self._object(value, form.section, path)
        if value is None or (form.kind in ("list", "map") and not isinstance(value, list | tuple)):
            expected = {"list": "a list", "map": "a flat list of keys and values"}.get(form.kind, "a value")
            self._refuse(path, error("wrong-type", f"expected {expected}, got {quoted(value)}", path))
        elif form.kind == "list" and form.item is not None:
            return [self.unwrap(entry, form.item, (*path, index)) for index, entry in enumerate(value)]
        return value

    def _object(self, envelope: Any, section: Section, path: KeyPath) -> Any:
        fault = _envelope_fault(envelope, path)
        if fault is not None:
            self._refuse(path, fault)
            return None
        self._warn_of_unknown(envelope, _ENVELOPE_KEYS, path)
        content, path = envelope["_object"], (*path, "_object")
        self._warn_of_unknown(content, tuple(section.fields), path)
        known = (key for key in content if key in section.fields)
        return {key: self.unwrap(content[key], section.fields[key].form, (*path, key)) for key in known}

    def _warn_of_unknown(self, mapping: Mapping[Any, Any], keys: tuple[str, ...], path: KeyPath) -> None:
        for key in (str(key) for key in mapping if key not in keys):
            message = "Glow has no such key, and ignores it"
            self.diagnostics.append(
                warning("unknown-key", message, (*path, key), hint=did_you_mean(key, keys))
            )

    def _refuse(self, path: KeyPath, fault: Diagnostic) -> None:
        self.refused.add(path)
        self.diagnostics.append(fault)


def _envelope_fault(envelope: Any, path: KeyPath) -> Diagnostic | None:
    if not isinstance(envelope, Mapping):
        return error(
            "wrong-type", f"expected a mapping of _bc_version and _object, got {quoted(envelope)}", path
        )
    version, version_path = envelope.get("_bc_version"), (*path, "_bc_version")
    if "_bc_version" not in envelope:
        return error("missing-key", "each of Glow's objects needs this key", version_path)
    if type(version) is not int or version != 0:
        return error(
            "unsupported-version", f"Glow has only version 0, and this is {quoted(version)}", version_path
        )
    if "_object" not in envelope:
        return error("missing-key", "each of Glow's objects needs this key", (*path, "_object"))
    if not isinstance(envelope["_object"], Mapping):
        return error(
            "wrong-type", f"expected a mapping, got {quoted(envelope['_object'])}", (*path, "_object")
        )
    return None


def _wire(value: Any) -> Any:
    if isinstance(value, GlowDocument):
        return value.to_dynamic()
    if isinstance(value, Mapping):
        return [text for entry in sorted(value.items()) for text in entry]
    if isinstance(value, tuple):
        return [_wire(entry) for entry in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _envelope_schema(content: dict[str, Any]) -> dict[str, Any]:
    labels: dict[str, Any] = {key: content.pop(key) for key in ("title", "description") if key in content}
    del content["additionalProperties"]  # Glow ignores unknown keys.
    for field in content["properties"].values():
        if field.get("default") == {}:
            field["default"] = []
        if "anyOf" in field:  # None stands for an absent key, and is never written.
            field.update(field.pop("anyOf")[0])
            del field["default"]
    properties = {"_bc_version": {"const": 0}, "_object": content}
    return {**labels, "type": "object", "properties": properties, "required": list(_ENVELOPE_KEYS)}
