"""Calls into the ML libraries: without their chatter or telemetry, and with their exceptions in one line."""

import logging
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from compilespec.core.diagnostics import SpecError, error
from compilespec.core.keypath import KeyPath

_NOISY_LOGGERS = ("torch", "onnxscript", "onnx_ir")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# In the source of OpenVINO, and in that of ONNX Runtime, which adds the function's signature.
_LIBRARY_PLACES = re.compile(
    r"(Exception from|Check '.*' failed at) src/\S+:\d+:|/onnxruntime_src/\S+ [^(]*\(.*?\) "
)
_MAX_REASON_LENGTH = 400
NEEDS_ONNXRUNTIME = (
    "this needs onnxruntime, for calibration, padding.skip, or an ONNX model's reference and fallback"
)

# torch's tracers keep their state in globals, so only one thread may be inside them.
tracing_lock = threading.RLock()
# Whether a module that was compiled in place is to run its own code, as it must to be the reference.
as_written: ContextVar[bool] = ContextVar("as_written", default=False)


@contextmanager
def running_as_written() -> Iterator[None]:
    token = as_written.set(True)
    try:
        yield
    finally:
        as_written.reset(token)


@contextmanager
def without_tracing_lock() -> Iterator[None]:
    """Lets go of the lock, however often this thread holds it, and takes it again afterwards."""
    depth = 0
    with suppress(RuntimeError):
        while True:
            tracing_lock.release()
            depth += 1
    try:
        yield
    finally:
        for _ in range(depth):
            tracing_lock.acquire()


@contextmanager
def quietly() -> Iterator[None]:
    """Trace, load or export without warnings and log lines, one thread at a time."""
    with tracing_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # torch gives many of its loggers a level of their own, so the parent's is not enough.
        names = [name for name in list(logging.root.manager.loggerDict) if name.startswith("torch.")]
        loggers = [logging.getLogger(name) for name in (*_NOISY_LOGGERS, *names)]
        levels = {logger: logger.level for logger in loggers if logger.level or logger.name in _NOISY_LOGGERS}
        for logger in levels:
            logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import
    try:
        import onnxruntime
    except ModuleNotFoundError:
        raise SpecError(error("missing-package", NEEDS_ONNXRUNTIME, hint="pip install onnxruntime")) from None
    return onnxruntime


def import_openvino() -> Any:
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # Its import reports usage.
    import openvino

    return openvino


@contextmanager
def failing_as(
    code: str, what: str, path: KeyPath = (), *, passing: Any = SpecError, **more: Any
) -> Iterator[None]:
    """Makes any exception an error that gives its reason. A model, a pass or a backend may raise any type."""
    try:
        yield
    except passing:
        raise
    except Exception as exception:
        raise SpecError(error(code, f"{what}: {reason(exception)}", path, **more)) from exception


def reason(exception: BaseException) -> str:
    """What went wrong, in a line. The libraries wrap the real cause in pages of general advice."""
    while exception.__cause__ is not None:
        exception = exception.__cause__
    paragraph = _COLOURS.sub("", str(exception)).strip().partition("\n\n")[0]
    text = " ".join(_LIBRARY_PLACES.sub("", paragraph).split()) or type(exception).__name__
    return text if len(text) <= _MAX_REASON_LENGTH else text[:_MAX_REASON_LENGTH] + "..."
