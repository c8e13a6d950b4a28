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
_TUNED = b"tuned"


class CacheFile:
    """Holds a magic string, a digest of the key, a mark if it is tuned, an aligned body, and a
    checksum of all those. The key must spell everything that the body depends on.
    """

    def __init__(self, path: Path, key: bytes) -> None:
        self.path = path
        self._start = _MAGIC + checksum.digest([key])

    def read(self) -> memoryview | None:
        """An aligned, private copy of the body, if the file is whole and has this key."""
        with contextlib.suppress(OSError, ValueError, MemoryError):
            if self.path.is_file():  # Opening a pipe would wait.
                with open(self.path, "rb") as file:
                    if file.read(len(self._start)) == self._start:
                        return self._body_of(storage.read_into_memory(file))
        return None

    def write(self, body: list[bytes | memoryview], is_tuned: bool = False) -> None:
        """Replaces the file in one step, if it is a cache and can be written.

        Compiling again is quick but tuning is not, so it warns when a tuning is lost.
        """
        header = (self._start + _TUNED * is_tuned).ljust(storage.ALIGNMENT, b"\0")
        try:
            if (old := self._header()) is None:
                self._warn("is not a cache file, so it was left alone")
                return
            self.path.parent.mkdir(parents=True, exist_ok=True)
            storage.write_file(self.path, checksum.appended([header, *body]))
        except (Error, OSError, ValueError) as error:
            if is_tuned:
                self._warn(f"could not be written, so the tuning ends with this session: {error}")
            return
        if old.startswith(_TUNED, len(self._start)) and not is_tuned:
            self._warn("was tuned, but did not suit this session, which replaced it; tune again")

    def _warn(self, message: str) -> None:
        warnings.warn(f"{str(self.path)!r} {message}", RuntimeWarning, stacklevel=1)

    def _header(self) -> bytes | None:
        """None if the path holds something else. A missing, empty or damaged cache is one."""
        if not self.path.is_file():
            return None if self.path.exists() else b""
        with open(self.path, "rb") as file:
            header = file.read(storage.ALIGNMENT)
        wrong = sum(map(operator.ne, header, _MAGIC))
        return header if wrong <= (_MOST_WRONG_BYTES if len(header) >= len(_MAGIC) else 0) else None

    def _body_of(self, contents: memoryview) -> memoryview | None:
        # The file may have changed since its start was read.
        is_sound = contents[: len(self._start)] == self._start and checksum.matches(contents)
        return contents[storage.ALIGNMENT : -checksum.SIZE] if is_sound else None
