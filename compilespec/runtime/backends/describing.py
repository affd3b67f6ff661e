"""What a backend offers on this host, as plain data. An installed one is imported."""

from typing import Any

from compilespec.core.diagnostics import SpecError
from compilespec.core.settings import json_schema
from compilespec.runtime.backends import find_backend, install_command, is_installed, needed_modules, own_name
from compilespec.runtime.backends.options import expected
from compilespec.runtime.backends.protocol import optional
from compilespec.runtime.libraries import reason
from compilespec.spec.backend_names import canonical_backend
from compilespec.spec.plug_ins import class_of_options


def describe(name: str) -> dict[str, Any]:
    """Describes a backend. One that is broken gets a `fault`, and raises nothing."""
    found: dict[str, Any] = {"name": name, "version": None, "install": None, "fault": None}
    found |= {key: [] for key in ("devices", "device_kinds", "precisions", "quantisations", "formats")}
    try:
        backend = find_backend(name)
        found |= {key: list(optional(backend, key)) for key in ("quantisations", "formats")}
        found |= {"device_kinds": list(backend.devices), "precisions": list(backend.precisions)}
        if missing := [module for module in needed_modules(backend, "torch") if not is_installed(module)]:
            is_usable = set(missing).isdisjoint(backend.requires)  # for builds, at least
            fault = f"for torch models it lacks {', '.join(missing)}" if is_usable else "not installed"
            if not is_usable and own_name(backend) and "onnx" in found["formats"]:
                fault += f" (ONNX models and builds need only the package {name})"
            found |= {"fault": fault, "install": install_command(name, backend)}
        if all(map(is_installed, backend.requires)):
            found |= {"version": backend.version(), "devices": list(backend.find_devices())}
    except SpecError as refusal:
        found["fault"] = refusal.diagnostics[0].message
    except Exception as exception:  # such as a shared library that does not load
        found["fault"] = f"it cannot start: {reason(exception)}"
    return found


def _takes(schema: dict[str, Any]) -> str:
    choices = schema.get("enum", [None])
    return (
        "boolean"
        if choices[0] is True
        else expected(schema).replace("'", "").replace(" or ", ", ").removesuffix(", null")
    )


def describe_with_options(name: str) -> dict[str, Any]:
    backend = find_backend(name := canonical_backend(name))
    found = describe(name)
    try:
        properties = (
            json_schema(cls) if (cls := class_of_options(backend)) else optional(backend, "options_schema")
        ).get("properties", {})
    except ImportError:
        return found | {"options": None, "also_listed": []}
    listed = () if found["version"] is None else optional(backend, "listed_names")()
    found["also_listed"] = [each for each in listed if each not in properties]
    options = [
        {"name": name, "takes": _takes(schema), "description": schema.get("description", "")}
        for name, schema in properties.items()
        if isinstance(schema, dict)
        and schema.get("not") != {}
        and name not in ("bc_version", "extends", "$schema")
    ]
    return found | {"options": options}
