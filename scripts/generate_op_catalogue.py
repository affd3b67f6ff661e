"""Rewrite the catalogues of ops, from the installed torch, ONNX and ONNX Runtime."""

import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime
import torch

FOLDER = Path(__file__).parents[1] / "compilespec" / "spec"
DOMAINS = {"": "onnx", "ai.onnx.ml": "ai.onnx.ml", "com.microsoft": "com.microsoft"}
DTYPES = {"float": "float32", "double": "float64"}


def catalogue_text() -> str:
    overloads: dict[str, set[str]] = {}
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("aten::"):
            overloads.setdefault(schema.name.removeprefix("aten::"), set()).add(
                schema.overload_name or "default"
            )
    version = torch.__version__.partition("+")[0]
    header = (
        f"# Each aten op of torch {version}, then its overloads. Made by scripts/generate_op_catalogue.py.\n"
    )
    return header + "".join(f"{op} {' '.join(sorted(overloads[op]))}\n" for op in sorted(overloads))


def onnx_catalogue_text() -> str:
    def kinds(parameters) -> str:
        return ",".join(map(kind, parameters)) or "-"

    def kind(parameter) -> str:
        containers = {each.partition("(")[0] for each in parameter.types}
        if containers in ({"seq"}, {"optional"}):
            return "sequence" if "seq" in containers else "optional"
        if len(parameter.types) == 1 and containers == {"tensor"}:
            dtype = min(parameter.types)[len("tensor(") : -1]
            return DTYPES.get(dtype, dtype)
        return (getattr(parameter, "type_str", None) or parameter.typeStr).replace(" ", "").replace(",", ";")

    runtimes = onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    schemas = sorted(runtimes, key=lambda each: each.since_version) + onnx.defs.get_all_schemas()
    rows = {
        f"{DOMAINS[each.domain]}::{each.name}": f"{kinds(each.inputs)} {kinds(each.outputs)}"
        for each in schemas
        if each.domain in DOMAINS
    }
    header = (
        f"# Each op of ONNX {onnx.__version__} and ONNX Runtime {onnxruntime.__version__}, then the "
        "types of its inputs and outputs. Made by scripts/generate_op_catalogue.py.\n"
    )
    return header + "".join(f"{op} {rows[op]}\n" for op in sorted(rows))


if __name__ == "__main__":
    (FOLDER / "aten_ops.txt").write_text(catalogue_text(), "utf-8")
    (FOLDER / "onnx_ops.txt").write_text(onnx_catalogue_text(), "utf-8")
