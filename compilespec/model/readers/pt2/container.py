"""A zip file whose members are read in place, since weights can be a zip inside a zip."""

from __future__ import annotations

import io
import struct
import zipfile
from typing import IO, Any, cast

from compilespec.core.diagnostics import SpecError, error

MIB = 1024 * 1024
MAX_DOCUMENT_BYTES = 256 * MIB  # the graph, a table of weights, or one of the user's files
MAX_INFLATED_BYTES = 2048 * MIB  # torch never compresses, but a tool that repacks its archives may


class Container:
    def __init__(self, stream: IO[bytes], file: str) -> None:
        self.file = file
        self._stream = stream
        self._zip = zipfile.ZipFile(stream)
        if min((info.header_offset for info in self._zip.infolist()), default=0) != 0:
            # A file that is cut short may now end with one of the zips inside it.
            raise zipfile.BadZipFile("it does not cover the whole file")
        self.names = dict.fromkeys(self._zip.namelist()).keys()

    def size(self, name: str) -> int:
        return self._zip.getinfo(name).file_size

    def read(self, name: str, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
        size = self.size(name)
        if size > limit:
            message = (
                f"the archive's {name} is too large: {size // MIB} MiB, and the limit is {limit // MIB} MiB"
            )
            raise SpecError(error("model-too-large", message, file=self.file))
        with self._zip.open(name) as member:
            return member.read(size)  # with a size, it never inflates more than was declared

    def open(self, name: str) -> IO[bytes]:
        """Opens a member as a stream with a free `seek`, which zipfile's own lacks before Python 3.12."""
        info = self._zip.getinfo(name)
        if info.compress_type != zipfile.ZIP_STORED:
            return io.BytesIO(self.read(name, MAX_INFLATED_BYTES))
        self._stream.seek(info.header_offset)
        name_length, extra_length = struct.unpack("<26xHH", self._stream.read(30))
        start = self._stream.tell() + name_length + extra_length
        if start + info.file_size > self._stream.seek(0, io.SEEK_END):
            raise EOFError(f"{name} runs past the end of the file")
        return cast(IO[bytes], _Window(self._stream, start, info.file_size))


class _Window(io.RawIOBase):
    """A stretch of another stream."""

    def __init__(self, stream: IO[bytes], start: int, size: int) -> None:
        self._stream, self._start, self._size = stream, start, size
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._position, 0)
        self._stream.seek(self._start + self._position)
        data = self._stream.read(left if size is None or size < 0 else min(size, left))
        self._position += len(data)
        return data


def expect(kind: type, value: Any) -> Any:
    """A value from the archive's JSON, checked here so that a wrong type cannot travel on."""
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    if kind is int and abs(cast(int, value)) > 2**64:
        raise OverflowError("an integer is beyond 64 bits")
    return value
