"""The keys of what a program returns, from the structure that its archive records."""

import json
from collections.abc import Sequence

from compilespec.model.readers.pt2.values import Json


def result_keys(module: Json) -> Sequence[object]:
    """Of a flat mapping or record. Any other result has none, as has one whose record makes no sense."""
    try:
        tree = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]
        if any(child["type"] is not None for child in tree["children_spec"]):
            return ()
        if tree["type"] == "collections.namedtuple":
            keys = module["treespec_namedtuple_fields"][tree["context"]]["field_names"]
        else:
            keys = json.loads(tree["context"])
    except (LookupError, TypeError, ValueError, RecursionError):
        return ()
    match keys:
        case list() if tree["type"] == "builtins.dict":
            return keys
        case [[*names], []] | [*names] if all(isinstance(name, str) for name in names):  # a dataclass first
            return names
    return ()
