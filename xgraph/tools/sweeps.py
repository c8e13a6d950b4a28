"""Turns the arguments of `bench` into the points of a sweep."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

from xgraph.errors import Error
from xgraph.ir.node import MAX_ELEMENTS
from xgraph.ops.method import integer
from xgraph.tools.result import Setting


@attrs.frozen
class RandomSizes:
    low: int
    high: int
    count: int
    seed: int

    def drawn(self, name: str, count: int) -> list[int]:
        """One from each of `count` equal parts of the logarithm's range, in random order."""
        generator = np.random.default_rng([self.seed, zlib.crc32(ascii(name).encode())])
        places = generator.permutation((np.arange(count) + generator.random(count)) / count)
        return [int(self.low * ((self.high + 1) / self.low) ** place) for place in places]


def random_sizes(low: int, high: int, count: int = 16, *, seed: int = 0) -> RandomSizes:
    """For `bench`: sizes from `low` to `high`, spread evenly over the logarithm of that range.

    Several in one sweep are drawn together, so they make `count` cases and not every combination.
    """
    given = {"low": low, "high": high, "count": count, "seed": seed}
    sizes = RandomSizes(*(integer(x, f"random_sizes: {name}") for name, x in given.items()))
    if not 1 <= sizes.low <= sizes.high <= MAX_ELEMENTS:
        raise Error(f"random_sizes needs 1 <= low <= high <= 2^40, not {low} and {high}")
    if sizes.count < 1 or sizes.seed < 0:
        raise Error("random_sizes: count must be positive, and seed must not be negative")
    return sizes


class Point(NamedTuple):
    """One combination of what is swept."""

    #: The graph's name, if there are several.
    name: str
    arguments: Mapping[str, Any]
    sizes: Mapping[str, int]
    setup: Mapping[str, Any]
    force: Mapping[str, Any]

    def identity(self, without: Collection[str] = ()) -> frozenset[tuple[str, Hashable]]:
        """Each setting but these, with something that tells its values apart."""
        if "device" in without:
            without = {*without, "threads", "isa"}
        return frozenset(
            (key, repr(value) if isinstance(value, Setting) else id(value))
            for part in ({"graph": self.name}, *self[1:])
            for key, value in part.items()
            if key not in without
        )


def points(
    names: Iterable[str],
    parameters: Mapping[str, Any],
    sizes: Mapping[str, Any],
    options: Mapping[str, Any],
    force: Mapping[str, Any],
) -> list[Point]:
    setups = list({str(o): o for o in map(_applicable, _combinations(options))}.values())
    return [
        Point(name, *parts)
        for name, drawn in itertools.product(names, _draws({**parameters, **sizes}))
        for parts in itertools.product(
            # A parameter that is a tuple is one value, such as a shape.
            _combinations(_with_drawn(parameters, drawn), list | range),
            _combinations(_with_drawn(sizes, drawn)),
            setups,
            _combinations(force),
        )
    ]


def grouped(swept: Iterable[Point], versus: Collection[str]) -> list[list[Point]]:
    """The points that are timed in turns: those that differ only in the settings `versus`."""
    groups: dict[Hashable, list[Point]] = {}
    for index, point in enumerate(swept):
        groups.setdefault(point.identity(versus) if versus else index, []).append(point)
    return list(groups.values())


def _draws(choices: Mapping[str, Any]) -> list[dict[str, int]]:
    ranges = {name: x for name, x in choices.items() if isinstance(x, RandomSizes)}
    count = max((x.count for x in ranges.values()), default=0)
    rows = set(zip(*(x.drawn(name, count) for name, x in ranges.items()), strict=True))
    return [dict(zip(ranges, row, strict=True)) for row in sorted(rows)] or [{}]


def _with_drawn(choices: Mapping[str, Any], drawn: Mapping[str, int]) -> dict[str, Any]:
    return {name: drawn[name] if isinstance(x, RandomSizes) else x for name, x in choices.items()}


def _combinations(
    choices: Mapping[str, Any], swept: Any = list | tuple | range
) -> Iterator[dict[str, Any]]:
    """An array with one axis is swept too. One with more is a single value, such as weights."""
    axes = [
        choice if isinstance(choice, swept) or getattr(choice, "ndim", 0) == 1 else [choice]
        for choice in choices.values()
    ]
    for chosen in itertools.product(*axes):
        items = (item.item() if isinstance(item, np.generic) else item for item in chosen)
        yield dict(zip(choices, items, strict=True))


def _applicable(setup: dict[str, Any]) -> dict[str, Any]:
    """Other devices have no threads or instruction sets to sweep."""
    return setup if setup["device"] == "cpu" else setup | {"threads": None, "isa": None}


def plain(labels: Mapping[str, Any]) -> dict[str, Setting]:
    """Settings as JSON holds them, and as they read in any process."""

    def setting(value: Any) -> Setting:
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        if isinstance(value, np.ndarray):
            return f"{value.dtype}{list(value.shape)}"
        return str(getattr(value, "__name__", value))

    return {str(key): setting(value) for key, value in labels.items()}
