"""Adds the backends' names to an editor's schema, and one backend's devices and options."""

from collections.abc import Iterable

from compilespec.api.editor.patterns import ANY_TEXT, NULL, any_case, choices, either, offer, rewritten
from compilespec.core.declare.schema_reading import Schema
from compilespec.core.diagnostics import raise_or_warn, warning
from compilespec.core.settings import json_schema
from compilespec.runtime.backends import backend_names, find_backend, is_installed
from compilespec.runtime.backends.protocol import Backend, optional
from compilespec.spec.backend_names import BUILT_IN_BACKENDS, GLOW_BACKENDS, canonical_backend
from compilespec.spec.devices import ANY, KINDS
from compilespec.spec.plug_ins import class_of_options

_OPTIONS = "#/$defs/Options"
_DEVICES = {
    "cpu": ("cpu", "The CPU."),
    "cuda": ("cuda:0", "An NVIDIA or AMD GPU, by its index."),
    "xpu": ("xpu:0", "An Intel GPU, by its index."),
    "mps": ("mps", "An Apple GPU."),
    "npu": ("npu:0", "An NPU, by its index."),
    ANY: (ANY, "The best device that is present."),
}


def add_backend(schema: Schema, name: str | None) -> None:
    names = backend_names()
    accepted = either(map(_spellings_of, (*names, *GLOW_BACKENDS)))
    message = f"There is no such backend. Write one of: {', '.join(names)}."
    offer(schema, "backend", choices({each: _summary(each) for each in names}, accepted, message))
    if name is None:  # A plug-in may have devices of any kind.
        _require(schema, {"devices": _devices(KINDS, ANY_TEXT)})
        return
    backend = find_backend(name := canonical_backend(name))
    kinds = either(map(any_case, (*backend.devices, ANY)))
    settings = {"devices": _devices(backend.devices, rf"\s*{kinds}(?::[0-9]+)?\s*")}
    if options := _options(name, backend):
        schema["$defs"]["Options"] = options
        settings["backend_options"] = {"$ref": _OPTIONS}
    # A file that names another backend is left to `validate`.
    is_named = {"type": ["string", "null"], "pattern": f"^{_spellings_of(name)}$"}
    schema |= {"if": {"properties": {"backend": is_named}}, "then": {}}
    _require(schema["then"], settings)


def _require(schema: Schema, settings: Schema) -> None:
    """Adds rules for settings that are written at the top, or in a profile."""
    profiles = {"items": {"properties": settings}}
    schema["allOf"] = [{"properties": settings | {"profiles": profiles}}]


def _spellings_of(name: str) -> str:
    ignored = "[^A-Za-z0-9]*"
    return ignored + any_case("".join(filter(str.isalnum, name)), ignored) + ignored


def _summary(name: str) -> str:
    if name not in BUILT_IN_BACKENDS:  # Importing it may be slow, or fail.
        return "A backend from another package."
    backend = find_backend(name)
    types = [*backend.precisions, *["int8"] * bool(optional(backend, "quantisations"))]
    return f"Runs on {', '.join(backend.devices)}, in {', '.join(types)}."


def _devices(kinds: Iterable[str], accepted: str) -> Schema:
    offered = dict(_DEVICES.get(kind, (kind, "")) for kind in (*kinds, ANY))
    # Tools disagree on what a bare "gpu" is.
    members = choices(
        offered, rf"(?!\s*{any_case('gpu')}\b){accepted}", f"Write one of: {', '.join(offered)}."
    )
    return {"items": {"anyOf": members}}


def _options(name: str, backend: Backend) -> Schema | None:
    if cls := class_of_options(backend):
        # Its migrations and validators take more than its schema says, so nothing is flagged.
        return {"anyOf": [_embedded(json_schema(cls), f"{_OPTIONS}/anyOf/0"), {}]}
    try:
        options = _embedded(optional(backend, "options_schema"), _OPTIONS)
    except ImportError:
        message = f"the schema has no options, as they cannot be listed without the library of {name}"
        raise_or_warn([warning("options-unchecked", message, file="--backend")])
        return None
    listed = optional(backend, "listed_names")() if all(map(is_installed, backend.requires)) else ()
    # `null` resets an option, which another layer may then be the one to give.
    known = {key: _or_null(each) for key, each in options.get("properties", {}).items()}
    options = {key: value for key, value in options.items() if key not in ("type", "required")}
    options["properties"] = known | {key: {"doNotSuggest": True} for key in listed if key not in known}
    others = options.get("additionalProperties", True)
    unknown = NULL | {"errorMessage": f"{name} has no such option."}
    return options | {"additionalProperties": unknown if others is False else _or_null(others)}


def _or_null(option: Schema | bool) -> Schema | bool:
    if isinstance(option, bool):
        return option or NULL
    if option.get("not") == {}:
        return NULL | {"doNotSuggest": True, "errorMessage": f"Not set here: {option.get('description')}."}
    about = {key: option[key] for key in ("description",) if key in option}
    return about | {"anyOf": [option, NULL]}


def _embedded(schema: Schema, pointer: str) -> Schema:
    """Gives a backend's schema as a part of ours, with standard keywords in place of `catalogue`."""

    def translated(part: Schema) -> Schema:
        if part.get("$ref", "").startswith("#"):
            part["$ref"] = pointer + part["$ref"][1:]
        keys = part.get("propertyNames", {})
        # A newer library may have more than its catalogue, so those names are only offered.
        if names := keys.get("then", keys).get("catalogue"):
            part["properties"] = {name: {} for name in names} | part.get("properties", {})
        if "catalogue" in keys.get("then", keys):
            del part["propertyNames"]
        if names := part.pop("catalogue", None):
            part["allOf"] = [*part.get("allOf", ()), {"anyOf": [{"enum": list(names)}, {}]}]
        return part

    return rewritten(
        {key: value for key, value in schema.items() if key not in ("$schema", "$id")}, translated
    )
