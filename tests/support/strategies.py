"""Random specs and Glow documents."""

from hypothesis import strategies as st

from compilespec import (
    CompileSpec,
    Fusion,
    GlowOverrides,
    GlowSettings,
    Input,
    Precision,
    PrecisionOverrides,
    Profile,
    Selector,
    glow,
)

TRICKY = [
    "1e-4",
    "no",
    "010",
    "0o7",
    "0x1F",
    "1.10",
    "null",
    "~",
    "<<",
    "=",
    "1_000",
    "1:30",
    ".inf",
    "2024-01-01",
]
TRICKY += [
    " a",
    "a: b",
    "# c",
    "*a",
    "- x",
    "[",
    "a\nb",
    "\x85",
    "\u2028",
    "\ufeff",
    "日本語",
    "😀",
    "'",
    '"',
    "${HOME}",
]
text = st.sampled_from(TRICKY) | st.text(st.characters(codec="utf-8"), max_size=8)
names = text.filter(bool)
finite = st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    text | st.booleans() | st.integers(-(2**63), 2**63) | finite,
    lambda inner: st.lists(inner | st.none(), max_size=3) | st.dictionaries(text, inner, max_size=3),
    max_leaves=6,
)
options = st.dictionaries(text, values, max_size=3)
ops = st.sampled_from(["aten::add", "aten::mul", "aten::gelu", "quantized::conv2d"])
selectors = st.lists(
    st.builds(Selector, op=ops)
    | st.builds(Selector, op=st.none() | ops, module=names, node=st.none() | names),
    max_size=3,
)
devices = st.lists(st.sampled_from(["cpu", "cuda:0", "cuda:1", "any"]), min_size=1, max_size=2)
small = st.integers(1, 9)


def some(cls, **fields):
    required = {
        key: fields.pop(key) for key in ("backend", "dtype", "shape", "glow_backend") if key in fields
    }
    return st.fixed_dictionaries(required, optional=fields).map(lambda given: cls(**given))


PRECISION = {
    "compute": st.sampled_from(["float32", "float16", "bfloat16"]),
    "keep_io_types": st.booleans(),
    "clip": st.booleans(),
    "keep_fp32": selectors,
}
GLOW = {"dump_glow_dag": st.booleans(), "onnx_file_name_prefix": text, "available_devices": st.lists(small)}
inputs = some(
    Input,
    name=names,
    dtype=st.sampled_from(["float32", "int64", "qint8"]),
    shape=st.lists(small | st.sampled_from(["batch", "no", "null", "true"]), max_size=3),
    scale=finite.filter(lambda scale: scale > 0),
    offset=small,
)
profiles = some(
    Profile,
    name=names,
    input_sets=st.lists(st.lists(inputs, max_size=2), max_size=2),
    precision=some(PrecisionOverrides, **PRECISION),
    devices=devices,
    replicas=small,
    backend_options=options,
    glow=some(GlowOverrides, **GLOW),
)
specs = some(
    CompileSpec,
    backend=names,
    backend_options=options,
    devices=devices,
    replicas=small,
    lazy=st.booleans(),
    tolerance=finite.filter(lambda tolerance: tolerance > 0),
    precision=some(Precision, **PRECISION),
    fusion=some(Fusion, blocklist=selectors, min_group_size=small, max_group_size=small, start_index=small),
    profiles=st.lists(profiles, max_size=2),
    glow=some(GlowSettings, **GLOW),
)


def any_glow(cls):
    """Every field of one of Glow's flat documents, set at random or left out."""
    fields = {}
    for name, field in cls._section.fields.items():
        if name in ("opBlocklistStrVec", "op_blacklist"):
            fields[name] = st.lists(ops, max_size=3)
        elif field.form.kind in ("map", "list", "text"):
            kinds = {"map": st.dictionaries(text, text, max_size=2), "list": st.lists(small), "text": names}
            fields[name] = kinds[field.form.kind]
        elif isinstance(field.default, bool):
            fields[name] = st.booleans()
        else:
            fields[name] = st.integers(1 if "replication" in name else min(field.default, 0), 9)
    return some(cls, **fields)


dims = st.lists(st.integers(0, 9), max_size=3)
glow_inputs = st.builds(
    glow.InputSpec, elem_type=st.integers(18, 45) | st.integers(0, 11), dims=dims
) | st.builds(
    glow.InputSpec, elem_type=st.sampled_from([12, 13, 17]), dims=dims, scale=st.floats(1e-9, 9), offset=small
)
glow_groups = st.builds(
    glow.CompilationGroup,
    settings=any_glow(glow.CompilationGroupSettings),
    input_sets=st.lists(st.lists(glow_inputs, max_size=2), max_size=2),
)
glow_specs = st.builds(
    glow.CompilationSpec,
    compilation_groups=st.lists(glow_groups, max_size=3),
    settings=any_glow(glow.CompilationSpecSettings),
    fuser_settings=any_glow(glow.FuserSettings),
    default_compilation_group_settings=any_glow(glow.CompilationGroupSettings),
)
