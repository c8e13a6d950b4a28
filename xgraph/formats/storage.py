"""Gets bytes from files and callers so that they stay as they are, and saves atomically."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from xgraph.errors import Error
from xgraph.ir.dtypes import Array

ALIGNMENT = 64
GRAPH_IDENTIFIER = b"XGRF"
#: A larger file is copied to a temporary one, whose pages can be released.
COPY_FROM_SIZE = 4 << 20
_HUGE_PAGE = 2 << 20

Chunks = Iterable[bytes | memoryview]


_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()


def read_file(path: Path) -> memoryview:
    """A read-only, aligned copy of the file, which no other program can change."""
    with _reporting("read", path), open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size < COPY_FROM_SIZE:
            return _aligned_copy(file.read())
        return _private_copy(file)


def read_into_memory(file: IO[bytes]) -> memoryview:
    """The whole file, in huge pages where the system has them."""
    memory = mmap.mmap(-1, os.fstat(file.fileno()).st_size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    file.seek(0)
    file.readinto(memory)  # type: ignore[attr-defined]
    return memoryview(memory).toreadonly()


def snapshot(buffer: Any) -> memoryview:
    """The bytes of a caller's buffer, copied unless they can never change."""
    view = memoryview(buffer)
    if not view.c_contiguous or not view.nbytes:
        return memoryview(view.tobytes())
    return view.cast("B") if type(view.obj) is bytes else _aligned_copy(view.cast("B"))


def release_pages(array: Array) -> None:
    """Takes a mapped array out of the resident size. It is read again when it is next used."""
    for mapping in _live_mappings():
        if _holds(mapping, array):
            base = np.frombuffer(mapping, np.uint8).ctypes.data
            start, end = (address - base for address in np.lib.array_utils.byte_bounds(array))
            start -= start % mmap.PAGESIZE
            mapping.madvise(mmap.MADV_DONTNEED, start, end - start)


def write_file(path: Path, chunks: Chunks) -> None:
    """Replaces the file in one step: whatever happens, it is the old one or the new one."""
    with _reporting("save", path):
        if path.exists() and not path.is_file():
            # A pipe or a device has no contents to lose, and must not be replaced.
            with open(path, "wb") as file:
                file.writelines(chunks)
            return
        target = Path(os.path.realpath(path))
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError("the file is read-only")
        temporary = target.with_name(f".xgraph-{os.urandom(8).hex()}.tmp")
        try:
            with open(temporary, "xb", buffering=_HUGE_PAGE) as file:
                if target.exists():
                    temporary.chmod(target.stat().st_mode)
                _write_in_huge_pages(file, chunks)
                os.fsync(file.fileno())
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)


def _write_in_huge_pages(file: IO[bytes], chunks: Chunks) -> None:
    """The page cache then holds the file in huge pages, which are far quicker to map."""
    room = _HUGE_PAGE
    for chunk in chunks:
        rest = memoryview(chunk).cast("B")
        while rest:
            written = file.write(rest[:room])
            rest, room = rest[written:], room - written
            if not room:
                file.flush()
                room = _HUGE_PAGE
    file.flush()


@contextlib.contextmanager
def _reporting(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Error(f"cannot {verb} {str(path)!r:.300}: {cause}") from error


def _map(file: IO[bytes]) -> mmap.mmap:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _mappings[id(mapping)] = mapping
    return mapping


def _private_copy(file: IO[bytes]) -> memoryview:
    # Slow to import, and seldom needed.
    import shutil
    import tempfile

    try:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy, 1 << 20)
            copy.flush()
            return memoryview(_map(copy))
    except OSError:  # The temporary folder is full or read-only.
        file.seek(0)
        return _aligned_copy(file.read())


def _live_mappings() -> list[mmap.mmap]:
    # `valuerefs` takes a copy, so other threads may load files meanwhile.
    return [mapping for ref in _mappings.valuerefs() if (mapping := ref()) is not None]


def _holds(mapping: mmap.mmap, array: Array) -> bool:
    return np.may_share_memory(np.frombuffer(mapping, np.uint8), array)


def _aligned_copy(data: bytes | memoryview) -> memoryview:
    room = np.empty(len(data) + ALIGNMENT, np.uint8)
    copy = room[-room.ctypes.data % ALIGNMENT :][: len(data)].data
    copy[:] = data
    return copy.toreadonly()
