"""The checksum that ends a graph file or a cache, and covers every byte before it."""

from __future__ import annotations

from collections.abc import Iterator

import xxhash

from xgraph.formats import storage

SIZE = 16


def digest(chunks: storage.Chunks) -> bytes:
    """XXH3-128, which runs at the speed of memory. It detects accidents, not forgeries."""
    state = xxhash.xxh3_128()
    for chunk in chunks:
        state.update(chunk)
    return state.digest()


def appended(chunks: storage.Chunks) -> Iterator[bytes | memoryview]:
    """The chunks, and then their checksum."""
    state = xxhash.xxh3_128()
    for chunk in chunks:
        state.update(chunk)
        yield chunk
    yield state.digest()


def matches(file: memoryview) -> bool:
    return digest(storage.released_blocks(file[:-SIZE])) == file[-SIZE:]
