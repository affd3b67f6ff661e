"""Rewrite the catalogue of aten ops from the installed torch."""

from pathlib import Path

import torch

CATALOGUE = Path(__file__).parents[1] / "compilespec" / "spec" / "aten_ops.txt"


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


if __name__ == "__main__":
    CATALOGUE.write_text(catalogue_text(), "utf-8")
