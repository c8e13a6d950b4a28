"""How the graph file and the text form lay out an array's elements."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dim_text, dims, dtypes
from xgraph.ir.bits import bits
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.packed_int4 import PackedInt4, from_pairs, to_pairs

# Bounds the copy that an array in another layout needs. Even, so that int4 pairs stay together.
_CHUNK_BYTES = 4 << 20


def stored_size(shape: tuple[int, ...], dtype: DType) -> int:
    return math.prod(_packed_shape(shape) if dtype == dtypes.INT4 else shape) * dtype.itemsize


def stored_chunks(array: Array) -> Iterator[memoryview]:
    """The stored bytes, a few megabytes at a time."""
    if isinstance(array, PackedInt4):
        yield from stored_chunks(to_pairs(array))
    elif array.nbytes > _CHUNK_BYTES:
        step = _CHUNK_BYTES // (array.nbytes // len(array))
        pieces = (array[i : i + step] for i in range(0, len(array), step)) if step else array
        for piece in pieces:
            yield from stored_chunks(piece)
    elif array.size:
        raw = np.ascontiguousarray(to_pairs(array) if array.dtype == dtypes.INT4 else bits(array))
        yield raw.data.cast("B")


def digest(array: Array) -> str:
    return sha256(stored_chunks(array))


def sha256(chunks: Iterable[bytes | memoryview]) -> str:
    import hashlib  # Slow to import, and of no use to loading.

    sha = hashlib.sha256()
    for chunk in chunks:
        sha.update(chunk)
    return sha.hexdigest()


def fixed_shape(shape: Shape) -> tuple[int, ...]:
    if not dims.is_static(shape):
        written = ", ".join(map(dim_text.expression, shape))
        raise Error(f"stored data cannot have the dynamic shape [{written}]")
    return shape  # type: ignore[return-value]


def from_stored(data: memoryview | bytes, shape: tuple[int, ...], dtype: DType) -> Array:
    """The array that `data` holds: a view, unless it is unaligned."""
    if len(data) != (size := stored_size(shape, dtype)):
        raise Error(f"{dtype}{list(shape)} takes {size} bytes, but {len(data)} are stored")
    if dtype == dtypes.INT4:
        return from_pairs(np.frombuffer(data, np.uint8).reshape(_packed_shape(shape)), shape)
    array = np.frombuffer(data, dtype).reshape(shape)
    if dtype == dtypes.BOOL and array.view(np.uint8).max(initial=0) > 1:
        raise Error("a stored bool is neither 0 nor 1")
    return array if array.flags.aligned else array.copy()


def _packed_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], (shape[-1] + 1) // 2) if shape else (1,)
