"""Settings classes made on the spot."""

from compilespec import Settings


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
