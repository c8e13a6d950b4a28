"""Compiles for many sizes by following one run's.

Whenever the compiler asks a question that depends on a dynamic size, the sizes of that run give the
answer, and a *guard* records it. The program is valid for all sizes that pass its guards.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any, cast

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Symbolic

#: Each class of sizes reaches this many times as far as the one before.
_CLASS_GROWTH = 4


class Guards:
    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = dict(sizes)
        self.example = dims.evaluator(sizes)
        #: None of these may be negative.
        self.conditions: dict[Symbolic, None] = {}
        #: The last two sizes that were found to differ.
        self.mismatch: tuple[Dim, Dim] | None = None
        self._simpler: dict[Dim, Dim] = {}
        self._typical = dims.evaluator({name: _middle(size) for name, size in sizes.items()})

    @contextlib.contextmanager
    def deciding(self) -> Iterator[None]:
        """Within this, comparing dynamic sizes adds guards."""
        token = dims.DECIDER.set(self)
        try:
            yield
        finally:
            dims.DECIDER.reset(token)

    def is_negative(self, dim: Symbolic) -> bool:
        negative = self.example(dim) < 0
        self._require(-dim - 1 if negative else dim)
        return negative

    def are_equal(self, a: Dim, b: Dim) -> bool:
        a, b = self.simplest(a), self.simplest(b)
        if self.example(a) != self.example(b):
            self._require(dims.maximum(a - b, b - a) - 1)
            self.mismatch = a, b
            return False
        if a != b:
            self._require(a - b)
            self._require(b - a)
            simple, other = sorted((a, b), key=_complexity)
            self._simpler[other] = simple
        return True

    def pin(self, dim: Symbolic) -> int:
        self.are_equal(dim, self.example(dim))
        return self.example(dim)

    def simplest(self, dim: Dim) -> Dim:
        """One form for all the sizes that guards make equal."""
        while dim in self._simpler:
            dim = self._simpler[dim]
        return dim

    def typical(self, dim: Symbolic) -> int:
        for name in sorted(dims.names_in(dim)):
            middle = _middle(self.sizes[name])
            if middle > _CLASS_GROWTH:
                self._require(dims.named(name) - middle // 2)
            self._require(middle * _CLASS_GROWTH // 2 - 1 - dims.named(name))
        try:
            return max(self._typical(dim), 1)
        except Error:  # The graph need not take the middle of the class.
            return 1

    def rounded(self, dim: Symbolic) -> Dim:
        try:
            self.example(size := self._rounded(dim))
        except Error:  # The graph need not take the middle of the class.
            return dim
        return size

    @functools.cached_property
    def _rounded(self) -> Callable[[Dim], Dim]:
        return dims.evaluator({name: _middle_of(name) for name in self.sizes})

    def _require(self, dim: Dim) -> None:
        if isinstance(dim, Symbolic):
            self.conditions[dim] = None


def example(number: Any) -> Any:
    """The value in the run that is being followed. It adds no guard, so results must not rest on
    it: use it to choose among ways that are all right, and all round alike.
    """
    return _current().example(number) if isinstance(number, dims.Expression) else number


def typical(dim: Dim) -> int:
    """A size for a cost model. It is the same for every run whose sizes are in the same classes
    (up to 7, 8 to 31, 32 to 127 and so on), and guards keep the program to those.
    """
    return _current().typical(dim) if isinstance(dim, Symbolic) else dim


def rounded(dim: Dim) -> Dim:
    """`typical`, as a size that is still dynamic. Comparing it with a threshold guards only the
    outcome, so one program serves all the classes that lie on one side.
    """
    return _current().rounded(dim) if isinstance(dim, Symbolic) else dim


def may_be_dynamic(dim: Dim) -> bool:
    """A dynamic size of 1 looks fixed, since it has programs of its own."""
    return not isinstance(dim, int) or (dim == 1 and 1 in _current().sizes.values())


def elsewhere_in_class(size: int) -> int:
    """A size in the other half of the class. Sizes of 0 and 1 have programs of their own."""
    return size if size < 2 else 2 * size if size < _middle(size) else size // 2


def _current() -> Guards:
    return cast(Guards, dims.DECIDER.get())


def _middle(size: int) -> int:
    middle = _CLASS_GROWTH
    while middle * _CLASS_GROWTH // 2 <= size:
        middle *= _CLASS_GROWTH
    return middle


@functools.lru_cache(64)
def _middle_of(name: str) -> Dim:
    """`_middle`, for sizes below 2^25."""
    middles = [_CLASS_GROWTH**power for power in range(1, 14)]
    size = dims.named(name)
    steps = (
        dims.is_positive(size + 1 - high // 2) * (high - low) for low, high in pairwise(middles)
    )
    return dims.FUNCTIONS["group"](sum(steps, start=middles[0]))


def _complexity(dim: Dim) -> tuple[int, str]:
    return (len(dim.text), dim.text) if isinstance(dim, Symbolic) else (0, "")
