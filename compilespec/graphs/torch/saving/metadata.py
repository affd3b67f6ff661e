"""What a dump keeps of the notes on each node. Much of it differs from one process to the next."""

import re
from typing import Any

from compilespec.graphs.names import is_users_trace
from compilespec.runtime.torch.graph import Draft, graph_modules


def clean_metadata(draft: Draft, keep_traces: bool) -> None:
    """Drops node metadata. Stack traces and `custom` show the author's code, and stay only on request."""
    for module in graph_modules(draft.module):
        module.meta.clear()
        for node in module.graph.nodes:
            meta = node.meta = dict(node.meta)
            meta.pop("from_node", None)  # it holds the addresses of graphs
            stack_trace, custom = meta.pop("stack_trace", None), meta.pop("custom", None) or {}
            if keep_traces and stack_trace and is_users_trace(stack_trace):
                meta["stack_trace"] = stack_trace
            if keep_traces:
                meta["custom"] = {
                    key: custom[key] for key in custom if not str(key).startswith("_torchdynamo")
                }
            if meta.get("nn_module_stack"):
                meta["nn_module_stack"] = _keyed_by_path(meta["nn_module_stack"])


def _keyed_by_path(modules: dict[str, Any]) -> dict[str, Any]:
    """Strict tracing keys each module by its address."""
    return {
        f"L__self__{entry[0]}{key.lstrip('0123456789')}" if re.match(r"\d{6}", key) else key: entry
        for key, entry in modules.items()
    }
