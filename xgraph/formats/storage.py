"""Gets bytes from files and callers so that they stay as they are, and saves atomically."""

from __future__ import annotations

import contextlib
import functools
import io
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from xgraph import system
from xgraph.errors import Error
from xgraph.ir.dtypes import Array
from xgraph.ir.packed_int4 import held_bytes
from xgraph.parallel import run_jobs

ALIGNMENT = 64
GRAPH_IDENTIFIER = b"XGRF"
#: A larger file is copied to a temporary one, whose pages can be released.
COPY_FROM_SIZE = 4 << 20
_HUGE_PAGE = 2 << 20
_SMALL_ARRAY = _HUGE_PAGE // 8
#: Large files are read, and leave the resident size, in blocks of this many bytes.
_BLOCK = 8 << 20
#: More threads than this gain nothing, since memory is the limit.
_MOST_READERS = 8

Chunks = Iterable[bytes | memoryview]


_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()


def user_path(path: str | os.PathLike[str]) -> Path:
    """A path that a caller gave, with `~` for the home folder."""
    try:
        return Path(os.path.expanduser(os.fsdecode(path)))
    except (TypeError, ValueError):
        raise Error(f"expected a path, not {path!r:.60}") from None


def read_file(path: Path) -> memoryview:
    """A read-only, aligned copy of the file, which no other program can change."""
    with _reporting("read", path), open(user_path(path), "rb") as file:
        if not file.seekable():
            return _aligned_copy(file.read())
        if _stamp(file).size >= COPY_FROM_SIZE:
            with contextlib.suppress(OSError):  # The temporary folder may be full or read-only.
                return _read_into(_temporary_memory, file)
        return read_into_memory(file)


def read_into_memory(file: io.BufferedReader) -> memoryview:
    """The whole file, read-only, in the process's own memory. A large one is in huge pages."""
    return _read_into(_aligned_memory, file)


def snapshot(buffer: Any) -> memoryview:
    """The bytes of a caller's buffer, copied unless they can never change."""
    view = memoryview(buffer)
    if not view.c_contiguous or not view.nbytes:
        return memoryview(view.tobytes())
    return view.cast("B") if type(view.obj) is bytes else _aligned_copy(view.cast("B"))


def release_pages(array: Array) -> None:
    """Takes a mapped array out of the resident size. It is read again when it is next used."""
    array = held_bytes(array)
    for mapping in _live_mappings():
        if _holds(mapping, array):
            base = np.frombuffer(mapping, np.uint8).ctypes.data
            start, end = (address - base for address in np.lib.array_utils.byte_bounds(array))
            # Reading one byte may have mapped the whole huge page around it.
            start, end = start - start % _HUGE_PAGE, end + -end % _HUGE_PAGE
            system.release_pages(mapping, start, end - start)


def detached(array: Array) -> Array:
    """A copy of a small mapped array, which would keep a huge page resident. Others as they are."""
    is_small = (
        array.nbytes < _SMALL_ARRAY and held_bytes(array) is array and array.flags.c_contiguous
    )
    if not (is_small and any(_holds(mapping, array) for mapping in _live_mappings())):
        return array
    copy = array.copy()
    release_pages(array)
    return copy


def released_blocks(data: memoryview) -> Iterator[memoryview]:
    """`data` in pieces, each of which gets `release_pages` after its turn."""
    for start in range(0, len(data), _BLOCK):
        yield (block := data[start : start + _BLOCK])
        release_pages(np.asarray(block))


def write_file(path: Path, chunks: Chunks) -> None:
    """Replaces the file in one step: whatever happens, it is the old one or the new one."""
    path = user_path(path)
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
            system.replace(temporary, target)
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
    except (OSError, ValueError, MemoryError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, PermissionError) and os.path.isdir(path):  # As Windows reports it.
            cause = "Is a directory"
        raise Error(f"cannot {verb} {str(path)!r:.300}: {cause}") from error


class _Stamp(NamedTuple):
    size: int
    modified: int


def _stamp(file: io.BufferedReader) -> _Stamp:
    status = os.fstat(file.fileno())
    return _Stamp(status.st_size, status.st_mtime_ns)


def _read_into(allocate: Callable[[int], memoryview], file: io.BufferedReader) -> memoryview:
    stamp = _stamp(file)
    memory = allocate(stamp.size)

    def read_block(start: int) -> int:
        block = memory[start : start + _BLOCK]
        count = 0
        while more := system.read_at(file, start + count, block[count:]):
            count += more
        release_pages(np.asarray(block))
        return count

    jobs = [functools.partial(read_block, start) for start in range(0, stamp.size, _BLOCK)]
    readers = min(len(jobs), os.cpu_count() or 1, _MOST_READERS)
    # Most formats have no checksum that would show a mixture of two files.
    if sum(run_jobs(jobs, readers - 1)) != stamp.size or _stamp(file) != stamp:
        raise ValueError("another program is writing to it")
    return memory.toreadonly()


def _temporary_memory(size: int) -> memoryview:
    mapping = system.releasable_pages(size)
    _mappings[id(mapping)] = mapping
    return memoryview(mapping)


def _aligned_memory(size: int) -> memoryview:
    # NumPy asks for huge pages for a large array.
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else ALIGNMENT
    room = np.empty(size + alignment, np.uint8)
    return room[-room.ctypes.data % alignment :][:size].data


def _live_mappings() -> list[mmap.mmap]:
    # `valuerefs` takes a copy, so other threads may load files meanwhile.
    return [mapping for ref in _mappings.valuerefs() if (mapping := ref()) is not None]


def _holds(mapping: mmap.mmap, array: Array) -> bool:
    return np.may_share_memory(np.frombuffer(mapping, np.uint8), array)


def _aligned_copy(data: bytes | memoryview) -> memoryview:
    copy = _aligned_memory(len(data))
    copy[:] = data
    return copy.toreadonly()
