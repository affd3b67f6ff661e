"""Rewrite schemas/, the list of diagnostic codes and the generated tables in docs/ from the source."""

import json
import re
from pathlib import Path

from compilespec import CompileSpec, glow
from compilespec.core.text.writing import flow_yaml
from compilespec.spec.glow_table import HOMES

ROOT = Path(__file__).parents[1]
SCHEMAS = {"spec": CompileSpec, "glow-loader": glow.LoaderSettings, "glow-spec": glow.CompilationSpec}
SECTIONS = {
    "Precision": "`precision`",
    "Fusion": "`fusion`",
    "Selector": "A selector",
    "Profile": "A profile",
    "Input": "An input",
}
TYPE_NAMES = {"string": "text", "object": "mapping"}
REFERENCE_NAMES = {"Selector": "selector", "Profile": "profile", "Input": "input"}


def type_name(schema: dict) -> str:
    if "anyOf" in schema:
        shown = (
            each for each in schema["anyOf"] if not each.get("doNotSuggest") and each != {"type": ["null"]}
        )
        return " or ".join(map(type_name, shown))
    if "$ref" in schema:
        return REFERENCE_NAMES.get(schema["$ref"].rpartition("/")[2], "section")
    if "const" in schema:
        return "integer"
    if "enum" in schema:
        return ", ".join(f"`{each}`" for each in schema["enum"]) if len(schema["enum"]) < 9 else "torch dtype"
    kinds = (
        [kind for kind in schema["type"] if kind != "null"]
        if isinstance(schema["type"], list)
        else [schema["type"]]
    )
    names = [
        f"list of {type_name(schema['items'])}" if kind == "array" else TYPE_NAMES.get(kind, kind)
        for kind in kinds
    ]
    bounds = {"minimum": "≥", "exclusiveMinimum": ">"}
    return " ".join(
        [" or ".join(names), *(f"{sign} {schema[key]}" for key, sign in bounds.items() if key in schema)]
    )


def table(headers: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headers, ["---"] * len(headers), *rows])


def settings_table(section: dict) -> str:
    rows = []
    for key, schema in section.get("anyOf", [section])[-1]["properties"].items():
        default = f"`{flow_yaml(schema['default'])}`" if "default" in schema else "required"
        default = {"bc_version": "`1`", "extends": "none"}.get(key, default)
        rows.append([f"`{key}`", type_name(schema), default, schema["description"]])
    return table(["Key", "Type", "Default", "Meaning"], rows)


def settings_reference() -> str:
    schema = CompileSpec.json_schema()
    definitions = schema["$defs"]
    parts = [f"### The top level\n\n{settings_table(schema)}"]
    parts += [f"### {title}\n\n{settings_table(definitions[name])}" for name, title in SECTIONS.items()]
    return "\n\n".join(parts)


def glow_mapping() -> str:
    section = CompileSpec.json_schema()["$defs"]["GlowSettings"]["properties"]
    rows = []
    for home in HOMES:
        own = section[home.steps[1]] if home.steps[0] == "glow" else None
        rows.append(
            [
                f"`{home.path}`",
                f"`{home.loader_key}`" if home.loader_key else "",
                f"`{home.part}.{home.spec_key}`" if home.part else "",
                f"{own['description']} Default `{flow_yaml(own['default'])}`." if own else "",
            ]
        )
    return table(["Spec", "Loader settings", "CompilationSpec", "Meaning"], rows)


def generated_files() -> dict[Path, str]:
    files = {
        ROOT / "schemas" / f"{name}.schema.json": json.dumps(cls.json_schema(), indent=2) + "\n"
        for name, cls in SCHEMAS.items()
    }
    source = "".join(path.read_text("utf-8") for path in (ROOT / "compilespec").rglob("*.py"))
    codes = set(re.findall(r'\b(?:error|warning|report)\(\s*"([a-z0-9-]+)"', source))
    files[ROOT / "compilespec/cli/codes.txt"] = "".join(f"{code}\n" for code in sorted(codes))
    for page, content in (("spec.md", settings_reference()), ("glow.md", glow_mapping())):
        path = ROOT / "docs" / page
        before, _, after = re.split(
            r"(?s)(?<=generate_reference\.py -->\n)(.*)(?=<!-- end -->)", path.read_text("utf-8")
        )
        files[path] = f"{before}\n{content}\n\n{after}"
    return files


if __name__ == "__main__":
    for file, text in generated_files().items():
        file.write_text(text, "utf-8")
