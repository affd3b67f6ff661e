"""Turns whatever a reader raises on a damaged file into one error."""

import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from compilespec.core.diagnostics import SpecError, error

# What zipfile, json and our own look-ups raise for bytes that are not what they should be.
_SIGNS_OF_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError, RuntimeError),
    *(LookupError, TypeError, ValueError, AttributeError, ArithmeticError),
)


@contextmanager
def reporting_damage(file: str, part: str) -> Iterator[None]:
    try:
        yield
    except SpecError:
        raise
    except _SIGNS_OF_DAMAGE as fault:
        detail = f"{fault} is missing" if isinstance(fault, KeyError) else str(fault)
        message = f"the model is damaged: cannot read {part} ({detail[:200]})"
        hint = "copy it again, or export the model again"
        raise SpecError(error("damaged-model", message, hint=hint, file=file)) from fault
