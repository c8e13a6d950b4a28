"""The table of op cases, and the decorator that adds to it."""

import functools
import itertools
import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

from promises import ONE_OP
from sketch import Sketch

#: Every remainder of a 64-lane vector, and one more.
TAILS = range(1, 66)


class Case(NamedTuple):
    name: str
    function: Callable
    tolerance: float
    #: Holds each element to the tolerance by itself, for data of very mixed sizes.
    pointwise: bool

    def build(self):
        """The graph, and arrays for its inputs."""
        t = Sketch(zlib.crc32(self.name.encode()))
        return t.build(self.function(t)), t.arrays


CASES: dict[str, Case] = {}


def cases(*rows, tolerance=ONE_OP, pointwise=False, **choices):
    """Adds `function(sketch, *row, **choice)` for each row and each combination of choices."""

    def add(function):
        for row, choice in itertools.product(rows or [()], itertools.product(*choices.values())):
            options = dict(zip(choices, choice, strict=True))
            name = "-".join([function.__name__, *map(_label, (*row, *choice))])
            assert name not in CASES, name
            call = functools.partial(_call, function, row, options)
            CASES[name] = Case(name, call, tolerance, pointwise)
        return function

    return add


def _call(function, row, options, t):
    return function(t, *row, **options)


def _label(item):
    if isinstance(item, dict):
        return "_".join(f"{key}{_label(value)}" for key, value in item.items()) or "plain"
    if isinstance(item, tuple | list):
        return "x".join(map(_label, item)) or "scalar"
    return re.sub(r"[^\w.]+", "_", str(item).replace("-", "m"))
