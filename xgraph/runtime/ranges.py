"""Chooses the sizes to compile for, so that programs cover ranges of them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from xgraph.compiler.guards import Guards
from xgraph.ir import dims
from xgraph.ir.dim_arrays import array_evaluator
from xgraph.ir.dtypes import Array
from xgraph.runtime.backend import Ranges

#: Ranges with more combinations than this are sampled.
_MOST_POINTS = 1 << 16


class Samples:
    """Sizes that no program takes yet. Iterating gives the first that is left, until none is."""

    def __init__(self, ranges: Ranges) -> None:
        self._names = list(ranges)
        self._bounds = np.array(list(ranges.values()), np.int64)
        axes = [range(low, high + 1) for low, high in ranges.values()]
        if math.prod(map(len, axes)) <= _MOST_POINTS:
            points = np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))
        else:
            rng = np.random.default_rng(0)
            points = np.stack([_draw(rng, *bounds) for bounds in ranges.values()], -1)
        # The largest sizes come first, and the arena is laid out for them.
        #: A row for each sample, and a column for each size.
        self.points: Array = points[np.argsort(-np.log1p(points).sum(1), kind="stable")]

    def __iter__(self) -> Iterator[dict[str, int]]:
        while len(self.points):
            first, self.points = self.points[0], self.points[1:]
            yield dict(zip(self._names, first.tolist(), strict=True))

    def drop(self, chosen: Array) -> bool:
        self.points = self.points[~chosen]
        return bool(chosen.any())

    def drop_invalid(self, guards: Guards) -> None:
        """Drops the samples that break a rule in the same way as the one that `guards` followed.

        Chance seldom makes two sizes equal, so where a rule wants that, the samples are mended.
        """
        value_of = array_evaluator(dict(zip(self._names, self.points.T, strict=True)))
        alike = np.ones(len(self.points), np.bool_)
        for condition in guards.conditions:
            alike &= value_of(condition) >= 0
        mended = self.points[:0]
        difference = guards.mismatch[0] - guards.mismatch[1] if guards.mismatch else 0
        for column, name in reversed(list(enumerate(self._names))):
            for sign in (1, -1):
                rest = dims.named(name) - sign * difference
                if difference != 0 and name not in dims.names_in(rest) and not len(mended):
                    mended = self.points.copy()
                    mended[:, column] = value_of(rest)
                    low, high = self._bounds[column]
                    mended = mended[
                        alike & (low <= mended[:, column]) & (mended[:, column] <= high)
                    ]
        self.points = np.concatenate([self.points[~alike], mended])


def _draw(rng: np.random.Generator, low: int, high: int) -> Array:
    """Both ends, and as many small sizes as large, since programs change with a size's class."""
    by_ratio = np.expm1(rng.uniform(math.log1p(low), math.log1p(high + 1), _MOST_POINTS))
    kinds: list[Any] = [
        low,
        high,
        rng.integers(low, high + 1, _MOST_POINTS),
        by_ratio.astype(np.int64),
    ]
    return np.choose(rng.choice(4, _MOST_POINTS, p=[0.1, 0.1, 0.2, 0.6]), kinds).clip(low, high)
