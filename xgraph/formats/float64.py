"""Imports float64 tensors, which graphs do not hold, wherever that changes no result.

Rules see them as float32. What a rule makes of constants is then worked out in float64. What
depends on an input may only be moved and cast, since rounding early gives the same numbers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from xgraph import reference
from xgraph.formats.foreign import require
from xgraph.graph import in_order
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32, FLOATS, INT32, INT64, Array
from xgraph.ops.elementwise import CAST, WHERE
from xgraph.ops.quantization import Contents, real_values
from xgraph.ops.shape import CONCATENATE, PAD
from xgraph.value import Value

MAX_ELEMENTS = 1 << 26


class Float64Values:
    def __init__(self) -> None:
        #: The float64 contents of each constant that stands for some.
        self._exact: dict[Value, Array] = {}
        #: The values that depend on an input and may have been rounded to float32.
        self._rounded: set[Value] = set()

    def constant(self, numbers: Array | float) -> Value:
        exact = np.asarray(numbers, np.float64)
        with np.errstate(over="ignore"):
            value = Value.new_constant(exact.astype(FLOAT32))
        self._exact[value] = exact
        return value

    def result(
        self, value: Value, operands: Sequence[Value], doubles: Sequence[Value], is_double: bool
    ) -> Value:
        """What to keep of a rule's result. `doubles` are those of its operands that are float64."""
        if not doubles and not is_double:
            return value
        given = [x for operand in operands for x in (operand, *operand.inputs)]
        if value.owner is None and all(map(_is_fixed, in_order([], [value]))):
            contents = self._evaluate(value, set(in_order([], list(operands))))
            if is_double:
                return self.constant(contents)
            with np.errstate(over="ignore"):
                return Value.new_constant(contents.astype(value.dtype))
        # A float64 scalar is one of Python's numbers, which PyTorch narrows where it is used.
        if not any(x.ndim for x in doubles) and not (is_double and value.ndim):
            return value
        made = in_order(given, [value])[len(set(given)) :]
        require(
            all(map(_keeps_floats, made)),
            "float64 that depends on an input may be moved and cast, but not computed on",
        )
        if any(x in self._rounded or x in self._exact for x in doubles) or any(
            node.op is CAST and node.inputs[0].dtype in (INT32, INT64) and node.dtype in FLOATS
            for node in made
        ):
            require(
                value.dtype in FLOATS,
                f"this float64 tensor is held as float32, so a cast to {value.dtype} could differ",
            )
            self._rounded.add(value)
        return value

    def _evaluate(self, value: Value, earlier: set[Value]) -> Array:
        """The nodes that are not `earlier` keep all of float64's digits."""
        known: dict[Value, Contents] = {}
        for node in in_order([], [value]):
            require(
                math.prod(map(int, node.dims)) <= MAX_ELEMENTS,
                "a float64 constant may have 2^26 elements at most",
            )
            operands = [known[x] for x in node.inputs]
            if node in self._exact:
                known[node] = self._exact[node]
            elif node in earlier or node.data is not None:
                known[node] = reference.evaluate(node, operands)
            elif node.op is CAST and node.dtype == FLOAT32:
                known[node] = np.asarray(operands[0], np.float64)
            else:
                with np.errstate(all="ignore"):
                    numbers = map(real_values, node.inputs, operands)
                    result = np.asarray(node.op.reference(*numbers, **node.attrs))
                known[node] = result if node.dtype in FLOATS else result.astype(node.dtype)
        return np.asarray(known[value])


def _is_fixed(node: Value) -> bool:
    settings = (item for item in node.attrs.values() if type(item) is tuple)
    return all(map(dims.is_static, (node.dims, *settings)))


def _keeps_floats(node: Value) -> bool:
    if node.op.only_moves_data or node.op in (CAST, CONCATENATE, PAD, WHERE):
        return True
    return not any(x.dtype in FLOATS for x in node.inputs)
