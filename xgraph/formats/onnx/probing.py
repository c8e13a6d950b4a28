"""Finds what is unsupported in a node whose operands a refused node would have made."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from xgraph.errors import Error
from xgraph.formats.binding import Rule
from xgraph.formats.foreign import is_unsupported
from xgraph.formats.onnx.operands import Operand, lift
from xgraph.formats.onnx.table import annotation_at
from xgraph.ir import dims, dtypes
from xgraph.value import Value

#: What a rule raises, besides `Error`, for lists of the wrong length, sizes of 0 and such.
MALFORMED = ArithmeticError, LookupError, TypeError, ValueError
_RANKS = 4, 3, 2, 1, 5
_DTYPES = dtypes.FLOAT32, dtypes.UINT8


@attrs.frozen(eq=False)
class Failed:
    """Stands for what a node that was refused, or that could not be reached, would have made."""

    #: A guess at it.
    like: Operand = None


def probe(
    rule: Rule, build: Callable[[list[Operand]], Any], operands: Sequence[Operand | Failed]
) -> list[Failed] | None:
    """Builds the node on guesses, and raises only what shows a lack of support whatever they are.

    It gives guesses at the results, if any guess at the operands fits.
    """
    for attempt, (dtype, rank) in enumerate(
        [(_DTYPES[0], _RANKS[0]), *itertools.product(_DTYPES, _RANKS)]
    ):
        guesses: list[Operand] = []
        for position, x in enumerate(operands):
            if isinstance(x, Failed) and (attempt or x.like is None):
                guesses.append(_guess(annotation_at(rule, position), dtype, rank))
            else:
                guesses.append(x.like if isinstance(x, Failed) else x)
        try:
            results = build(guesses)
            return None if results is NotImplemented else list(map(Failed, results))
        except Error as error:
            if is_unsupported(str(error)) and dtype.name not in str(error):
                raise
        except MALFORMED:
            pass
    return None


def _guess(annotation: str, dtype: np.dtype[Any], rank: int) -> Operand:
    if annotation in ("int", "float", "bool", "Dim"):
        return lift(np.ones((), np.int64))
    if annotation in ("Shape", "Ints", "Floats", "Numbers"):
        return lift(np.ones(rank, np.int64))
    shape = tuple(dims.named(f"?{axis}") for axis in range(rank))
    return Value.new_input(shape, dtype, None, None)


class Blocked(Exception):
    """A node cannot be built, for a reason that is already recorded."""

    def __init__(self, guesses: Sequence[Failed] | None = None) -> None:
        self.guesses = guesses
