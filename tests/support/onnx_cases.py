"""The test cases that the installed onnx package has for each operator, as models to launch and judge."""

import functools
import importlib
import pkgutil
import warnings

import numpy as np
import onnx
import onnxruntime

import compilespec


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return {each.name.removeprefix("test_"): each for each in collect_testcases(None)}


def case(name):
    """A case is worked out when its operator's module is imported, so this is far quicker than `cases`."""
    from onnx.backend.test.case import node

    for module in pkgutil.iter_modules(node.__path__):
        if name.replace("_", "").startswith(module.name.replace("_", "")):
            with warnings.catch_warnings(action="ignore"):
                importlib.import_module(f"{node.__name__}.{module.name}")
    return next((each for each in node._NodeTestCases if each.name == f"test_{name}"), None) or cases()[name]


def stock(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return session.run(None, dict(zip((port.name for port in session.get_inputs()), inputs, strict=True)))


def judge(name, folder, spec, tolerance=1e-3):
    """A verdict and its detail. None unless the case has plain arrays, and stock ONNX Runtime passes it."""
    given = case(name)
    inputs, expected = given.data_sets[0]
    if not all(map(_is_plain, (*inputs, *expected))):
        return None
    inputs = [np.asarray(each) for each in inputs]
    onnx.save(given.model, path := folder / f"{name}.onnx")
    try:
        if _fault(stock(path, inputs), expected, 1e-3):
            return None
    except Exception:
        return None
    with warnings.catch_warnings(action="always", record=True) as caught:
        try:
            results = compilespec.launch(spec, path, cache=False)(*inputs)
        except compilespec.SpecError as refusal:
            return "refused", refusal.diagnostics[0].message[:300]
    if fault := _fault(list(results.values()), expected, tolerance):
        return "wrong", fault
    left = [str(each.message).splitlines()[0] for each in caught if "left-to-torch" in str(each.message)]
    return ("left to ONNX Runtime", left[0]) if left else ("right", "")


def _is_plain(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"


def _fault(results, expected, tolerance):
    for found, wanted in zip(results, expected, strict=True):
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            return f"{found.dtype} {list(found.shape)}, not {wanted.dtype} {list(wanted.shape)}"
        is_right = found == wanted
        if wanted.dtype.kind == "f":
            bound = max(tolerance, 4 * np.finfo(wanted.dtype).eps)
            scale = np.abs(wanted[np.abs(wanted) < np.float64(1e38)]).max(initial=0)
            is_right = np.isclose(found, wanted, rtol=bound, atol=bound * scale, equal_nan=True)
        if not np.all(is_right):
            return f"{found[~is_right].flat[0]}, not {np.asarray(wanted)[~is_right].flat[0]}"
    return ""
