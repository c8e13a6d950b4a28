"""Recognizes integer tensors that rise evenly along each axis, as sums of ranges do."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xgraph.ir import dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import Array
from xgraph.ir.node import Ints
from xgraph.value import Value

Same = Callable[[Dim, Dim], bool]
_DEPTH = 12


class Ramp(NamedTuple):
    """The element at an index is `first` plus each coordinate times its axis's step."""

    first: Dim
    steps: Ints

    def plus(self, other: Ramp, factor: int = 1) -> Ramp:
        steps = tuple(a + factor * b for a, b in zip(self.steps, other.steps, strict=True))
        return Ramp(self.first + factor * other.first, steps)


def ramp_of(x: Value, shape: Shape, same: Same = operator.eq, depth: int = _DEPTH) -> Ramp | None:
    """The ramp that x is once it is broadcast to `shape`. `same` says which sizes are equal."""
    usable = depth and x.dtype == dtypes.INT64 and x.ndim <= len(shape)
    if not usable or (ramp := _own_ramp(x, same, depth - 1)) is None:
        return None
    missing = len(shape) - x.ndim
    steps = [0 if same(size, 1) else step for size, step in zip(x.dims, ramp.steps, strict=True)]
    # A dynamic size may turn out to be 1, and is then repeated.
    if any(s and not same(a, b) for s, a, b in zip(steps, x.dims, shape[missing:], strict=True)):
        return None
    return Ramp(ramp.first, (0,) * missing + tuple(steps))


def counted_axis(x: Value, size: Dim, start: int) -> int | None:
    """The first axis from `start` on along which x counts from 0 to `size`, and on no other."""
    ramp = ramp_of(x, x.dims)
    for axis in range(start, x.ndim):
        steps = tuple(int(i == axis and size != 1) for i in range(x.ndim))
        if x.dims[axis] == size and ramp == (0, steps):
            return axis
    return None


def _own_ramp(x: Value, same: Same, depth: int) -> Ramp | None:
    name = x.op.name
    if x.data is not None:
        return _constant_ramp(x.data)
    if name == "arange":
        first, _, step = x.attrs["span"]
        return Ramp(first, (step,)) if isinstance(step, int) else None
    if name not in ("add", "subtract", "broadcast_to", "reshape", "slice", "concatenate"):
        return None
    repeats = name in ("add", "subtract", "broadcast_to")
    found = [ramp_of(v, x.dims if repeats else v.dims, same, depth) for v in x.inputs[:2]]
    if len(ramps := [ramp for ramp in found if ramp is not None]) < len(x.inputs):
        return None
    ramp, source = ramps[0], x.inputs[0]
    if name in ("add", "subtract"):
        return ramp.plus(ramps[1], 1 if name == "add" else -1)
    if name == "reshape" and any(ramp.steps):
        if [n for n in source.dims if n != 1] != [n for n in x.dims if n != 1]:
            return None
        kept = (step for step, n in zip(ramp.steps, source.dims, strict=True) if n != 1)
        return Ramp(ramp.first, tuple(0 if n == 1 else next(kept) for n in x.dims))
    if name == "reshape":
        return Ramp(ramp.first, (0,) * x.ndim)
    if name == "slice":
        skipped = sum(map(operator.mul, ramp.steps, x.attrs["start"]))
        return Ramp(ramp.first + skipped, tuple(map(operator.mul, ramp.steps, x.attrs["step"])))
    if name == "concatenate" and len(ramps) == 2:
        axis, after = x.attrs["axis"], ramps[1]
        length, steps = source.dims[axis], list(ramp.steps)
        steps[axis] = after.steps[axis] if same(length, 1) else steps[axis]
        goes_on = tuple(steps) == after.steps and same(
            ramp.first + length * steps[axis], after.first
        )
        return Ramp(ramp.first, after.steps) if goes_on else None
    return ramp


def _constant_ramp(data: Array) -> Ramp | None:
    if not data.size:
        return None
    rises = [np.diff(data, axis=axis) for axis in range(data.ndim)]
    steps = tuple(int(rise.flat[0]) if rise.size else 0 for rise in rises)
    is_even = all((rise == step).all() for rise, step in zip(rises, steps, strict=True))
    return Ramp(int(data.flat[0]), steps) if is_even else None
