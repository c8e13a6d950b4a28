"""The dtypes that a graph may hold, and conversions of callers' data to arrays."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from xgraph.errors import Error
from xgraph.ir.dlpack import from_dlpack

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INT64: DType = np.dtype(np.int64)
INT32: DType = np.dtype(np.int32)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT4: DType = np.dtype(ml_dtypes.int4)
BOOL: DType = np.dtype(np.bool_)

FLOATS = frozenset({FLOAT32, FLOAT16, BFLOAT16})
INTEGERS = frozenset({INT64, INT32, INT8, UINT8})
NUMBERS = FLOATS | INTEGERS
ANY = NUMBERS | {BOOL}
QUANTIZED = frozenset({INT8, UINT8, INT4, INT32})
#: What `from_python` converts.
PYTHON_TYPES = float, int, bool, list, tuple

BY_NAME = {dtype.name: dtype for dtype in sorted(ANY | {INT4}, key=str)}
#: Takes either byte order to the one object for its dtype; `dtype.name` is far slower.
CANONICAL = {form: dtype for dtype in BY_NAME.values() for form in (dtype, dtype.newbyteorder())}
#: What kernels compute in, for each dtype that is stored.
WIDE: dict[DType, DType] = {
    dtype: FLOAT32 if dtype in FLOATS else INT64 if dtype == INT64 else INT32
    for dtype in BY_NAME.values()
}


def as_dtype(dtype: Any) -> DType:
    try:
        name = dtype if isinstance(dtype, str) and dtype in BY_NAME else np.dtype(dtype).name
    except (TypeError, ValueError):
        raise Error(f"{dtype!r} is not a dtype") from None
    if name not in BY_NAME:
        raise Error(f"dtype {name} is not supported; use one of {', '.join(BY_NAME)}")
    return BY_NAME[name]


def integer_range(dtype: DType) -> tuple[int, int]:
    info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(info.min), int(info.max)


def is_numeric(array: Array) -> bool:
    return array.dtype.kind in "biuf" or array.dtype in (BFLOAT16, INT4)


def as_array(given: Any) -> Array:
    """An array that shares the memory of anything with the buffer protocol or DLPack."""
    if type(given) is np.ndarray:
        return given
    try:
        if hasattr(given, "__dlpack__") and not _converts_itself(given):
            return from_dlpack(given)
        return np.asarray(memoryview(given) if isinstance(given, bytes) else given)
    except (TypeError, ValueError, BufferError, RuntimeError, MemoryError) as error:
        raise Error(f"cannot read this {type(given).__name__} as an array: {error}") from None


def _converts_itself(tensor: Any) -> bool:
    """A library with a bfloat16 of its own, as PyTorch has, cannot put that in a NumPy array."""
    dtype = getattr(tensor, "dtype", None)
    has_own_bfloat16 = not isinstance(dtype, np.dtype) and "bfloat16" in str(dtype)
    return hasattr(tensor, "__array__") and not has_own_bfloat16


def exactly(array: Array, dtype: DType) -> Array | None:
    """`array` as `dtype`, or None if that would change a value."""
    if not is_numeric(array):
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        unchanged = (converted.astype(array.dtype) == array) & ((converted < 0) == (array < 0))
        return converted if np.all(unchanged | (converted != converted)) else None


def narrowest_floats(array: Array) -> Array:
    """Finite floats in 16 bits, if that changes none of them."""
    if array.itemsize == 2:
        return array
    for dtype in BFLOAT16, FLOAT16:
        # Most arrays that do not fit show it at once.
        if all(exactly(part, dtype) is not None for part in (array.flat[:64], array)):
            return array.astype(dtype)
    return array


def from_python(data: Any, dtype: DType | None = None) -> Array:
    """An array from Python numbers, which have no width of their own and so may round."""
    if dtype is FLOAT32 and type(data) in (float, int) and abs(data) < 1e38:
        return np.array(data, dtype)
    try:
        array = np.array(data, order="C")
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise Error(f"cannot make an array of this {type(data).__name__}: {error}") from None
    if not is_numeric(array):
        raise Error(f"expected an array or numbers, not {data!r:.60}")
    if dtype is None:
        dtype = {"b": BOOL, "f": FLOAT32}.get(array.dtype.kind, INT64)
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return array.astype(dtype)
    converted = exactly(array, dtype)
    if converted is None:
        raise Error(f"{data!r:.60} does not fit {dtype}; cast the other operand with astype()")
    return converted
