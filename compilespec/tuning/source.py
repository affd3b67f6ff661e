"""The line of the model's code that an operator came from."""

import re
from pathlib import PureWindowsPath
from typing import Any

from compilespec.graphs.names import is_users_trace
from compilespec.model.graph import Node

_FRAME = re.compile(r'File "(.*)", line (\d+).*(?:\n(?!\s*File ")(.*))?')
_LONGEST_CODE = 90


def origin_of(node: Node) -> dict[str, Any]:
    """Gives the fields that a finding and a culprit have of their operator."""
    return {"node": node.name, "module": node.module, "source": source_line(node)}


def source_line(node: Node) -> str:
    """Gives the innermost line that is not torch's own. It names no folder, since specs get shared."""
    frames = [
        (PureWindowsPath(file), line, code)
        for file, line, code in _FRAME.findall(node.stack_trace)
        if is_users_trace(file)
    ]
    own = [frame for frame in frames if not re.search(r"-packages/torch/", frame[0].as_posix())] or frames
    if not own:
        return ""
    file, line, code = own[-1]
    code = code.strip()
    if len(code) > _LONGEST_CODE:
        code = code[:_LONGEST_CODE] + "..."
    return f"{file.name}:{line}: {code}" if code else f"{file.name}:{line}"
