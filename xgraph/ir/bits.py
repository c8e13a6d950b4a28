"""Compares arrays exactly: -0.0 is not 0.0, and a NaN is itself."""

import numpy as np

from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array


def bits(array: Array) -> Array:
    """The elements as unsigned integers, which are equal only if they are stored alike."""
    raw = array.view(f"u{array.itemsize}")
    if array.dtype == dtypes.BOOL:
        return np.asarray(np.minimum(raw, 1))
    return np.asarray(raw & 15) if array.dtype == dtypes.INT4 else raw
