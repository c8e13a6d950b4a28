"""Finds what a matrix that is built from ranges holds on one side of a diagonal."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from xgraph.compiler.rewrite.fold import fold_constant
from xgraph.compiler.rewrite.ramps import Ramp, ramp_of
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import Array
from xgraph.value import Value

#: The most numbers that are kept track of for one value, and the most nodes that are followed.
_FEW, _DEPTH = 4, 48
#: Each comparison of a with b holds where sign * (a - b) + offset <= 0.
_COMPARISONS = {"less_equal": (1, 0), "less": (1, 1), "greater_equal": (-1, 0), "greater": (-1, 1)}
_MOVES = "broadcast_to", "reshape", "slice", "concatenate"


class Band(NamedTuple):
    """The elements whose column less their row is at most `edge`, or else those beyond it."""

    edge: Dim
    beyond: bool


class Bands:
    """Answers for the mask of an attention with these counts of queries and keys."""

    def __init__(self, queries: Dim, keys: Dim) -> None:
        self._queries, self._keys = queries, keys
        self._numbers: dict[tuple[Value, Band | None], Array | None] = {}
        self._simplest: dict[tuple[Value, Band], Value] = {}

    def numbers(self, x: Value, band: Band | None, depth: int = _DEPTH) -> Array | None:
        """The few numbers that x may hold in the band, or anywhere. None if they are not known."""
        if (x, band) not in self._numbers:
            found = self._find_numbers(x, band, depth - 1) if depth and not x.quant else None
            found = None if found is None or len(found := np.unique(found)) > _FEW else found
            is_truth = found is None and x.dtype == dtypes.BOOL
            self._numbers[x, band] = np.array([False, True]) if is_truth else found
        return self._numbers[x, band]

    def simplest(self, x: Value, band: Band | None, depth: int = _DEPTH) -> Value:
        """A value that broadcasts to what x holds in the band, with one row if it can."""
        if band is None or not depth:
            return x
        if (x, band) not in self._simplest:
            self._simplest[x, band] = self._simplify(x, band, depth - 1)
        return self._simplest[x, band]

    def _same(self, a: Dim, b: Dim) -> bool:
        """Whether the sizes are equal whenever there is a query."""
        own = dims.name_of(self._queries)
        size_of = dims.evaluator({n: dims.named(n) + int(n == own) for n in dims.names_in(a, b)})
        return a == b or bool(size_of(a) == size_of(b))

    def _operands(self, x: Value, band: Band | None) -> list[tuple[Value, Band | None]]:
        """Each operand with the band of it that lands in x's, or None if any part may."""
        name = x.op.name
        if band is None or x.ndim < 2:
            return [(v, None) for v in x.inputs]
        if name == "slice" and x.attrs["step"][-2:] == (1, 1):
            row, column = x.attrs["start"][-2:]
            return [(x.inputs[0], band._replace(edge=band.edge + column - row))]
        if name == "concatenate" and x.attrs["axis"] == x.ndim - 1:
            parts: list[tuple[Value, Band | None]] = []
            for v in x.inputs:
                if not (band.beyond and dims.never_negative(band.edge + 1 - v.dims[-1])):
                    parts.append((v, band))
                band = band._replace(edge=band.edge - v.dims[-1])
            return parts
        repeats = x.op.elementwise or name == "broadcast_to"
        # Columns that are as many as the keys are never repeated.
        aligned = x.dims[-2:], (x.dims[-2], self._keys if repeats else x.dims[-1])
        keeps_places = repeats or name == "reshape"
        return [(v, band if keeps_places and v.dims[-2:] in aligned else None) for v in x.inputs]

    def _find_numbers(self, x: Value, band: Band | None, depth: int) -> Array | None:
        name = x.op.name
        if x.data is not None:
            return x.data if x.data.size == 1 else None
        if (ramp := ramp_of(x, x.dims, self._same)) and not any(ramp.steps):
            fixed = (
                n for n in (ramp.first, 0, 1) if isinstance(n, int) and self._same(ramp.first, n)
            )
            return next(map(np.array, fixed), None)
        if name in _COMPARISONS and band and (truth := self._compared(x, band)) is not None:
            return np.array(truth)
        if name == "take":
            return self.numbers(x.inputs[0], None, depth)
        if not (x.op.elementwise or name in _MOVES or name == "cumsum"):
            return None
        found = [self.numbers(*operand, depth) for operand in self._operands(x, band)]
        if not found or len(known := [a for a in found if a is not None]) < len(found):
            return None
        if name == "cumsum":
            return None if known[0].any() else known[0]
        if name in _MOVES:
            return np.concatenate(known)
        choices = (Value.new_constant(grid.ravel()) for grid in np.meshgrid(*known))
        results = fold_constant(x.with_inputs(*choices))
        return None if results is None else results.data

    def _compared(self, x: Value, band: Band) -> bool | None:
        """The result of comparing two ramps, if it is the same throughout the band."""
        a, b = (ramp_of(v, x.dims, self._same) for v in x.inputs)
        if a is None or b is None:
            return None
        sign, offset = _COMPARISONS[x.op.name]
        excess = Ramp(offset, (0,) * x.ndim).plus(a.plus(b, -1), sign)
        rise = excess.steps[-1]
        if rise not in (1, -1) or excess.steps != (*[0] * (x.ndim - 2), -rise, rise):
            return None
        at_edge = excess.first + rise * (band.edge + band.beyond)
        if (rise > 0) == band.beyond:  # The excess grows from the edge into the band.
            return False if dims.never_negative(at_edge - 1) else None
        return True if dims.never_negative(-at_edge) else None

    def _simplify(self, x: Value, band: Band, depth: int) -> Value:
        if (numbers := self.numbers(x, band)) is not None and len(numbers) == 1:
            return Value.new_constant(numbers.reshape(()))
        name = x.op.name
        if x.dims[-2:-1] in ((), (1,)) or not (x.op.elementwise or name in _MOVES[:3]):
            return x
        operands = [self.simplest(*operand, depth) for operand in self._operands(x, band)]
        if name == "broadcast_to":
            return operands[0]
        if all(new is old for new, old in zip(operands, x.inputs, strict=True)):
            return x
        if x.op.elementwise:
            return x.with_inputs(*operands)
        (new,), (old,) = operands, x.inputs
        matrix = (1, 1, *new.dims)[-2:]
        if name == "reshape" and all(size == 1 for size in new.dims[:-2]):
            return new.reshape(matrix)
        new = new.broadcast_to(old.dims[:-2] + matrix)
        if name == "reshape":
            return new.reshape(x.dims[:-2] + matrix)
        spans = list(zip(x.attrs["start"], x.dims, x.attrs["step"], strict=True))
        spans[-2:] = [(0, 1, 1) if n == 1 else s for n, s in zip(matrix, spans[-2:], strict=True)]
        return new.slice(*zip(*spans, strict=True))
