"""Evaluates size expressions in NumPy, for many sizes at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from xgraph.ir import dims
from xgraph.ir.dtypes import Array

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floordiv": np.floor_divide,
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda *sizes: functools.reduce(lambda a, b: np.where(a == 1, b, a), sizes),
    "not_one": lambda size: size,
    "group": lambda size: size,
    "floor": lambda x: np.floor(x).astype(np.int64),
    "float": np.float64,
    "float32": lambda x: np.float64(np.float32(x)),
    "fadd": np.add,
    "fmul": np.multiply,
    "fdiv": np.divide,
    "sqrt": np.sqrt,
}


def array_evaluator(sizes: Mapping[str, Any]) -> Callable[[dims.Number], Array]:
    """`dims.evaluator` for int64 arrays of sizes."""
    return np.errstate(all="ignore")(dims.evaluator(sizes, _FUNCTIONS))


def tabulate(entry: dims.Number, count: int) -> Array:
    """The values of an expression of `dims.INDEX`, for the indices from 0 up to `count`."""
    return np.broadcast_to(array_evaluator({"": np.arange(count)})(entry), count)
