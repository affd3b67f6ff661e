"""The keys of what a program returns, from the structure that its archive records."""

import json
from collections.abc import Sequence

from compilespec.model.readers.pt2.values import Json


def result_keys(module: Json) -> tuple[list[str], bool]:
    """Gives the key that holds each output, and whether each key holds just a value.

    Only a mapping or a record has keys, and only if what the archive says of it makes sense.
    """
    try:
        tree = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]
        parts = zip(_keys(module, tree), tree["children_spec"], strict=True)
        keys = [str(key) for key, child in parts for _ in range(_count_leaves(child))]
        return keys, all(child["type"] is None for child in tree["children_spec"])
    except (LookupError, TypeError, ValueError, RecursionError):
        return [], False


def _keys(module: Json, tree: Json) -> Sequence[object]:
    if tree["type"] == "collections.namedtuple":
        keys = module["treespec_namedtuple_fields"][tree["context"]]["field_names"]
    else:
        keys = json.loads(tree["context"])
    match keys:
        case list() if tree["type"] == "builtins.dict":
            return keys
        case [[*names], []] | [*names] if all(isinstance(name, str) for name in names):  # a dataclass first
            return names
    return ()


def _count_leaves(tree: Json) -> int:
    return 1 if tree["type"] is None else sum(map(_count_leaves, tree["children_spec"]))
