"""Reads what a dataclass or a pydantic class declares, and changes nothing in it."""

import builtins
import collections
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import pydantic
from pydantic.fields import FieldInfo

from compilespec.core.declare.fields import CONSTRAINTS, is_constant
from compilespec.core.declare.forms import REQUIRED, Field, Form, Kind, Section

# From an annotation, and the names that it may use, to its form.
Describe = Callable[[Any, Mapping[str, Any]], Form]


class Tracked:
    """The base of what `track` hands out in place of a section or a container."""

    __slots__ = ()
    __wrapped__: Any


def untracked(value: Any) -> Any:
    """Unwraps a tracking proxy. This goes by `type`, as a proxy passes for the real class in `isinstance`."""
    return value.__wrapped__ if issubclass(type(value), Tracked) else value


def kind_of(cls: Any) -> Kind | None:
    """Says what kind of settings class this is, or None if it is not one."""
    if not isinstance(cls, type) or is_root_model(cls):
        return None
    if isinstance(vars(cls).get("_section"), Section):
        return "settings"
    if hasattr(cls, "__pydantic_fields__"):
        return "pydantic"
    return "dataclass" if dataclasses.is_dataclass(cls) else None


def is_root_model(cls: Any) -> bool:
    return getattr(cls, "__pydantic_root_model__", None) is True


def adopted_fields(section: Section, describe: Describe) -> list[Field]:
    """Lists the fields, and notes on `section` what else the class does."""
    cls = section.cls
    section.has_rules = _takes_no_arguments(section.member("check", Callable))
    section.derives = hasattr(cls, "__post_init__")
    if section.kind == "dataclass":
        section.derives |= not cls.__dataclass_params__.init
        return list(_dataclass_fields(cls, describe))
    adapter_of(cls)  # This completes a class that names one that was defined after it.
    found = cls.__pydantic_decorators__
    of_keys = [*found.model_validators.values(), *found.root_validators.values()]
    of_values = [*found.field_validators.values(), *found.validators.values()]
    section.reads_keys = any(each.info.mode != "after" for each in of_keys)
    section.has_reader = section.reads_keys or any(each.info.mode != "after" for each in of_values)
    aliases = (each for info in cls.__pydantic_fields__.values() for each in _aliases(info))
    section.nested_aliases = {each.path[0] for each in aliases if isinstance(each, pydantic.AliasPath)}
    section.derives |= bool(
        of_keys
        or of_values
        or getattr(cls, "__pydantic_post_init__", None)
        or getattr(cls, "__pydantic_custom_init__", False)
        or any(info.default_factory_takes_validated_data for info in cls.__pydantic_fields__.values())
    )
    return [
        pydantic_field(section, name, describe(with_metadata(info), {}))
        for name, info in cls.__pydantic_fields__.items()
    ]


def pydantic_field(section: Section, name: str, form: Form) -> Field:
    info: FieldInfo = section.cls.__pydantic_fields__[name]
    declared = getattr(section.cls, "__dataclass_fields__", {}).get(name)
    factory: Any = info.default_factory
    return Field(
        attribute=name,
        keys=_keys(name, info, section.config),
        form=form,
        constant=REQUIRED if info.is_required() else info.default,
        factory=factory,
        is_required=info.is_required(),
        varies=not is_constant(factory) and not info.default_factory_takes_validated_data,
        is_argument=declared is None or (declared.init and info.init is not False),
        is_stored=not info.init_var,
        metadata={"description": info.description, **(declared.metadata if declared else {})},
    )


@functools.cache
def adapter_of(cls: Any) -> pydantic.TypeAdapter[Any]:
    """A pydantic class's own validation, as `model_validate` does it."""
    if hasattr(cls, "model_rebuild"):
        cls.model_rebuild(_types_namespace=_local_names(cls))
    return pydantic.TypeAdapter(cls)


def with_metadata(info: FieldInfo) -> Any:
    extras = [*info.metadata, *([pydantic.Field(examples=info.examples)] if info.examples else [])]
    extras += [pydantic.Field(discriminator=info.discriminator)] if info.discriminator else []
    return Annotated[info.annotation, *extras] if extras else info.annotation


def _aliases(info: FieldInfo) -> list[Any]:
    return list(getattr(info.validation_alias, "choices", [info.validation_alias]))


def _keys(name: str, info: FieldInfo, config: Mapping[str, Any]) -> tuple[str, ...]:
    keys = [
        each for each in _aliases(info) if isinstance(each, str) and config.get("validate_by_alias", True)
    ]
    by_name = not keys or config.get("validate_by_name") or config.get("populate_by_name")
    return tuple(dict.fromkeys([*keys, *([name] if by_name else [])]))


def _dataclass_fields(cls: Any, describe: Describe) -> Iterator[Field]:
    stored, parameters = dataclasses.fields(cls), inspect.signature(cls.__init__).parameters
    for field in cls.__dataclass_fields__.values():
        if field not in stored and field.name not in parameters:  # It is a ClassVar, and not an InitVar.
            continue
        owner = next(each for each in cls.__mro__[::-1] if _declares(each, field))
        limits = {key: value for key, value in field.metadata.items() if key in CONSTRAINTS}
        annotation = Annotated[field.type, pydantic.Field(**limits)] if limits else field.type
        factory = None if field.default_factory is REQUIRED else field.default_factory
        yield Field(
            attribute=field.name,
            keys=(field.name,),
            form=describe(annotation, names_for(owner)),
            constant=field.default,
            factory=factory,
            is_required=field.default is REQUIRED and factory is None,
            varies=not is_constant(factory),
            is_argument=field.init,
            is_stored=field in stored,
            metadata=field.metadata,
        )


def _declares(cls: type, field: dataclasses.Field[Any]) -> bool:
    return vars(cls).get("__dataclass_fields__", {}).get(field.name) is field


def _takes_no_arguments(method: Any) -> bool:
    parameters = list(inspect.signature(method).parameters.values()) if inspect.isfunction(method) else []
    return bool(parameters) and all(each.default is not each.empty for each in parameters[1:])


class Unresolved(type):
    """A name in an annotation that does not exist at run time, as one imported under `TYPE_CHECKING`."""

    def __getattr__(cls, name: str) -> "Unresolved":
        if name.startswith("_"):
            raise AttributeError(name)
        return Unresolved(f"{cls.__name__}.{name}", (), {})

    def __getitem__(cls, parameters: Any) -> "Unresolved":
        return cls


class _Names(collections.ChainMap[str, Any]):
    def __missing__(self, name: str) -> Unresolved:
        return Unresolved(name, (), {})


def names_for(cls: type) -> Mapping[str, Any]:
    """What the quoted annotations of a class can refer to."""
    # Its function may have returned, and then the defaults are all that is left of the classes beside it.
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    seen = (each for field in fields for each in (field.default_factory, type(field.default)))
    by_name = {each.__name__: each for each in seen if isinstance(each, type)}
    inner = {name: each for name, each in vars(cls).items() if isinstance(each, type)}
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    return _Names(inner, {cls.__name__: cls}, _local_names(cls), module, vars(builtins), by_name)


def _local_names(cls: type) -> dict[str, Any]:
    """Finds the local variables of the function that defined the class, if it is still running."""
    function, is_local, _ = cls.__qualname__.rpartition(".<locals>.")
    frame = inspect.currentframe() if is_local else None
    while frame and (frame.f_code.co_qualname, frame.f_globals.get("__name__")) != (function, cls.__module__):
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}
