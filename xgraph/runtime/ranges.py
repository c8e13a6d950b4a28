"""Chooses the sizes to compile for, so that programs cover ranges of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xgraph.compiler.guards import Guards
from xgraph.ir import dims
from xgraph.ir.dim_arrays import array_evaluator
from xgraph.ir.dtypes import Array
from xgraph.runtime.backend import Ranges

#: Ranges with more combinations than this are sampled.
_MOST_POINTS = 1 << 16
#: How much of a range is searched for sizes that keep a rule.
_LONGEST_SEARCH = 1 << 18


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
        #: A row for each sample, and a column for each size.
        self.points = _largest_first(points)
        self._searched: set[dims.Dim] = set()

    def __iter__(self) -> Iterator[dict[str, int]]:
        while len(self.points):
            first, self.points = self.points[0], self.points[1:]
            yield dict(zip(self._names, first.tolist(), strict=True))

    def drop(self, chosen: Array) -> bool:
        self.points = self.points[~chosen]
        return bool(chosen.any())

    def drop_invalid(self, guards: Guards) -> None:
        """Drops the samples that break a rule in the same way as the one that `guards` followed.

        Chance seldom makes a size a multiple of 64, or two sizes equal, so samples are mended too.
        """
        value_of = self._evaluator(self.points)
        alike = np.ones(len(self.points), np.bool_)
        for condition in guards.conditions:
            alike &= value_of(condition) >= 0
        parts = [self.points[~alike]]
        if guards.mismatch:
            parts.append(self._tied(self.points[alike], guards.mismatch[0] - guards.mismatch[1]))
        if guards.conditions:
            parts.append(self._moved(next(reversed(guards.conditions))))
        self.points = _largest_first(np.concatenate(parts))

    def _evaluator(self, points: Array) -> Callable[[dims.Dim], Array]:
        return array_evaluator(dict(zip(self._names, points.T, strict=True)))

    def _tied(self, points: Array, difference: dims.Dim) -> Array:
        """The points with one size changed, so that `difference` is 0."""
        value_of = self._evaluator(points)
        for column, name in reversed(list(enumerate(self._names))):
            for sign in (1, -1):
                rest = dims.named(name) - sign * difference
                if difference != 0 and name not in dims.names_in(rest):
                    tied, (low, high) = points.copy(), self._bounds[column]
                    tied[:, column] = value_of(rest)
                    if len(tied := tied[(low <= tied[:, column]) & (tied[:, column] <= high)]):
                        return tied
        return points[:0]

    def _moved(self, fault: dims.Dim) -> Array:
        """The samples that meet the condition which broke a rule, moved to sizes that do not.

        It finds one such point where all sizes are alike, and from there searches along each axis.
        """
        if fault in self._searched:
            return self.points[:0]
        self._searched.add(fault)

        def is_faulty(points: Array) -> Array:
            return self._evaluator(points)(fault) >= 0

        steps = np.arange(min(int(self._bounds.max()) + 1, _LONGEST_SEARCH))
        diagonal = (steps[:, None] + 2).clip(*self._bounds.T)
        if not len(starts := diagonal[~is_faulty(diagonal)]):
            return self.points[:0]
        moved: Array = self.points[is_faulty(self.points)]
        for column, (low, high) in enumerate(self._bounds):
            line = starts[:1].repeat(len(steps), axis=0)
            line[:, column] = np.minimum(low + steps, high)
            sizes = line[~is_faulty(line), column]
            if 0 < len(sizes) < len(line):
                following = np.searchsorted(sizes, moved[:, column])
                moved[:, column] = sizes.take(following, mode="clip")
        return moved[~is_faulty(moved)]


def _largest_first(points: Array) -> Array:
    """The arena is laid out for the first sizes that a program meets."""
    return points[np.argsort(-np.log1p(points).sum(1), kind="stable")]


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
