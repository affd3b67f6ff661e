"""Settings classes made on the spot."""

import copy
import dataclasses

import pydantic

from compilespec import Settings

KINDS = ("settings", "dataclass", "pydantic dataclass", "model")
REQUIRED = dataclasses.MISSING


def format_with(fields, name="Format", **attributes):
    """`fields` maps each name to its annotation and default."""
    namespace = {key: default for key, (_, default) in fields.items()}
    annotations = {key: annotation for key, (annotation, _) in fields.items()}
    return type(
        name, (Settings,), {"bc_version": 1, "__annotations__": annotations, **namespace, **attributes}
    )


def section_with(fields, name="Part", **attributes):
    return format_with(fields, name, bc_version=None, **attributes)


def holding(annotation, default):
    return format_with({"a": (annotation, default)})


def class_with(kind, fields, name="Part", post_init=None, **members):
    """A class of one of the `KINDS`. A default is REQUIRED, a value, or a class that is its own factory."""
    make = pydantic.Field if kind == "model" else dataclasses.field
    namespace = {"__annotations__": {key: each for key, (each, _) in fields.items()}, "__module__": __name__}
    for key, (_, default) in fields.items():
        if isinstance(default, type):
            namespace[key] = make(default_factory=default)
        elif default is not REQUIRED:
            is_shared = kind == "model" or type(default).__hash__ is not None
            namespace[key] = default if is_shared else make(default_factory=_copier(default))
    if post_init:
        namespace |= (
            {"model_post_init": lambda self, _: post_init(self)}
            if kind == "model"
            else {"__post_init__": post_init}
        )
    if kind == "settings":
        return type(name, (Settings,), namespace | members)
    if kind == "model":
        cls = type(
            name, (pydantic.BaseModel,), namespace | {"model_config": {"arbitrary_types_allowed": True}}
        )
    elif kind == "dataclass":
        cls = dataclasses.dataclass(type(name, (), namespace), kw_only=True)
    else:
        config = {"arbitrary_types_allowed": True}
        cls = pydantic.dataclasses.dataclass(type(name, (), namespace), kw_only=True, config=config)
    for key, member in members.items():
        setattr(cls, key, member)
    return cls


def _copier(value):
    return lambda: copy.deepcopy(value)
