"""`CacheFile`: keeps a back end's compiled state, and hands back nothing but what it kept."""

from __future__ import annotations

import contextlib
import operator
import warnings
from pathlib import Path
from typing import IO

import xxhash

from xgraph.errors import Error
from xgraph.formats import storage

_MAGIC = b"\x89xgraph cache\r\n\x1a"
#: A file with more wrong bytes than this in its magic string is somebody else's.
_MOST_WRONG_BYTES = 2
_CHECKSUM_BYTES = 16


def digest(chunks: storage.Chunks) -> bytes:
    """Runs at the speed of memory. It detects accidents, not forgeries."""
    state = xxhash.xxh3_128()
    for chunk in chunks:
        state.update(chunk)
    return state.digest()


class CacheFile:
    """Holds a magic string, a digest of the key, an aligned body, and a checksum of all those.

    The key must spell everything that the body depends on.
    """

    def __init__(self, path: Path, key: bytes) -> None:
        self.path = path
        self._header = (_MAGIC + digest([key])).ljust(storage.ALIGNMENT, b"\0")

    def read(self) -> memoryview | None:
        """The body, if the file is whole and has this key."""
        with contextlib.suppress(OSError, ValueError):
            if self.path.is_file():  # Opening a pipe would wait.
                with open(self.path, "rb", buffering=0) as file:
                    if file.read(len(self._header)) == self._header:
                        return self._checked_body(file)
        return None

    def write(self, body: list[bytes | memoryview]) -> None:
        """Replaces the file in one step, if it is a cache and can be written."""

        def chunks() -> storage.Chunks:
            yield self._header
            yield from body
            yield digest([self._header, *body])

        with contextlib.suppress(Error, OSError, ValueError):
            if self.path.exists() and not self._is_cache():
                message = f"{str(self.path)!r} is not a cache file, so it was left alone"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                return
            self.path.parent.mkdir(parents=True, exist_ok=True)
            storage.write_file(self.path, chunks())

    def _is_cache(self) -> bool:
        """An empty or damaged one counts."""
        if not self.path.is_file():
            return False
        with open(self.path, "rb") as file:
            start = file.read(len(_MAGIC))
        wrong = sum(map(operator.ne, start, _MAGIC))
        return wrong <= (_MOST_WRONG_BYTES if len(start) == len(_MAGIC) else 0)

    def _checked_body(self, file: IO[bytes]) -> memoryview | None:
        contents = storage.read_into_memory(file)
        body = contents[len(self._header) : -_CHECKSUM_BYTES]
        return body if digest([self._header, body]) == contents[-_CHECKSUM_BYTES:] else None
