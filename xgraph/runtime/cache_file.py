"""`CacheFile`: keeps a back end's compiled state, and hands back nothing but what it kept."""

from __future__ import annotations

import contextlib
import operator
import warnings
from pathlib import Path

from xgraph.errors import Error
from xgraph.formats import checksum, storage

_MAGIC = b"\x89xgraph cache\r\n\x1a"
#: A file with more wrong bytes than this in its magic string is somebody else's.
_MOST_WRONG_BYTES = 2


class CacheFile:
    """Holds a magic string, a digest of the key, an aligned body, and a checksum of all those.

    The key must spell everything that the body depends on.
    """

    def __init__(self, path: Path, key: bytes) -> None:
        self.path = path
        self._header = (_MAGIC + checksum.digest([key])).ljust(storage.ALIGNMENT, b"\0")

    def read(self) -> memoryview | None:
        """An aligned, private copy of the body, if the file is whole and has this key."""
        with contextlib.suppress(OSError, ValueError, MemoryError):
            if self.path.is_file():  # Opening a pipe would wait.
                with open(self.path, "rb") as file:
                    if file.read(len(self._header)) == self._header:
                        return self._body_of(storage.read_into_memory(file))
        return None

    def write(self, body: list[bytes | memoryview]) -> None:
        """Replaces the file in one step, if it is a cache and can be written."""
        with contextlib.suppress(Error, OSError, ValueError):
            if self.path.exists() and not self._is_cache():
                message = f"{str(self.path)!r} is not a cache file, so it was left alone"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                return
            self.path.parent.mkdir(parents=True, exist_ok=True)
            storage.write_file(self.path, checksum.appended([self._header, *body]))

    def _is_cache(self) -> bool:
        """An empty or damaged one counts."""
        if not self.path.is_file():
            return False
        with open(self.path, "rb") as file:
            start = file.read(len(_MAGIC))
        wrong = sum(map(operator.ne, start, _MAGIC))
        return wrong <= (_MOST_WRONG_BYTES if len(start) == len(_MAGIC) else 0)

    def _body_of(self, contents: memoryview) -> memoryview | None:
        start = len(self._header)
        # The file may have changed since its header was read.
        is_sound = contents[:start] == self._header and checksum.matches(contents)
        return contents[start : -checksum.SIZE] if is_sound else None
