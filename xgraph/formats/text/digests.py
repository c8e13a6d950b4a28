"""What stands for a large array in a text that leaves its elements out."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from xgraph.formats.text.literals import FLOAT64, Misplaced, parse_number, short_digest
from xgraph.ir.dtypes import Array
from xgraph.value import Value

_STATISTICS = "min", "max", "mean", "std", "non_finite"
_CHUNK = 1 << 18


class Digest(NamedTuple):
    """Only the hash is compared. The statistics tell a reader how large a change is."""

    sha256: str
    #: They are of the finite elements. The brief form has none.
    statistics: dict[str, str]

    @classmethod
    def of(cls, array: Array) -> Digest:
        return cls(short_digest(array), _statistics(array))

    @classmethod
    def parse(cls, tree: ast.expr) -> Digest | None:
        match tree:
            case ast.Call(ast.Name("sha256"), [ast.Constant(str(sha256))], keywords):
                statistics = {}
                for keyword in keywords:
                    if keyword.arg is None or keyword.arg not in _STATISTICS:
                        raise Misplaced(keyword, f"expected one of {', '.join(_STATISTICS)}")
                    statistics[keyword.arg] = f"{parse_number(keyword.value, FLOAT64):.5g}"
                return cls(sha256, statistics)
        return None

    def __str__(self) -> str:
        return f"sha256({self.sha256!r}{''.join(f', {k}={x}' for k, x in self.statistics.items())})"

    def change_to(self, new: Digest) -> str:
        changes = [f"sha256 {self.sha256!r:.70} -> {new.sha256!r:.70}"]
        if self.statistics and new.statistics:
            pairs = {k: [x.statistics.get(k, "0") for x in (self, new)] for k in _STATISTICS}
            moved = [f"{name} {a} -> {b}" for name, (a, b) in pairs.items() if a != b]
            changes += moved or ["with the same statistics"]
        return ", ".join(changes)


#: By a value, and which of its arrays was left out: "data", "scale" or "zero point".
Digests: TypeAlias = dict[tuple[Value, str], Digest]


def _statistics(array: Array) -> dict[str, str]:
    flat = np.asarray(array).reshape(-1)

    def chunks() -> Iterator[Array]:
        for start in range(0, flat.size, _CHUNK):
            chunk = flat[start : start + _CHUNK].astype(np.float64)
            yield chunk[np.isfinite(chunk)]

    with np.errstate(invalid="ignore"):
        parts = [(x.size, x.min(), x.max(), x.sum()) for x in chunks() if x.size]
        if not parts:
            return {"non_finite": f"{flat.size:.5g}"}
        counts, lows, highs, sums = zip(*parts, strict=True)
        mean = math.fsum(sums) / sum(counts)
        variance = math.fsum(np.square(x - mean).sum() for x in chunks()) / sum(counts)
    numbers = [min(lows), max(highs), mean, math.sqrt(variance)]
    numbers += [flat.size - sum(counts)] * (sum(counts) < flat.size)
    return {name: f"{x:.5g}" for name, x in zip(_STATISTICS, numbers, strict=False)}
