"""Shapes of which a run computes some elements, while sizes alone decide the others."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from xgraph.compiler.rewrite.size_arithmetic import Inexpressible
from xgraph.compiler.rewrite.sizes import Known, each, evaluate, is_small, numbers_in
from xgraph.graph import in_order
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import Array
from xgraph.value import Value


@attrs.frozen(eq=False)
class _Computed:
    """An element of a value. NumPy would look into the value itself."""

    value: Value
    index: int


def _elements_of(value: Value) -> list[Dim | Value] | None:
    """Each element of a few integers, as a size if sizes alone decide it, or else as a scalar."""
    if not is_small(value) or value.dtype not in dtypes.INTEGERS:
        return None
    known: Known = {}

    def operands(node: Value) -> tuple[Value, ...]:
        is_followed = numbers_in(node, known) is None and not node.op.is_opaque
        return node.inputs if is_followed and all(map(is_small, node.inputs)) else ()

    arrays: dict[Value, Array] = {}
    for node in in_order([], [value], operands):
        numbers = numbers_in(node, known)
        arrays[node] = (
            _partly(node, [arrays[x] for x in operands(node)]) if numbers is None else numbers
        )
    return [
        x.value.flatten()[x.index].astype(dtypes.INT64) if isinstance(x, _Computed) else x
        for x in arrays[value].flat
    ]


def shape_in(value: Value, find: Callable[[Value], Dim]) -> Shape | None:
    """`_elements_of`, with each scalar made a size by `find`."""
    elements = _elements_of(value)
    if elements is None:
        return None
    return tuple(find(x) if isinstance(x, Value) else dims.as_dim(x) for x in elements)


def computed_shape(x: Value, shape: Value, copies_zeros: bool = False) -> Shape | None:
    """The sizes for a reshape of x, or None if sizes alone decide them.

    The run resolves a -1 among those that it computes, and a 0 that stands for the size in x.
    """
    sizes: list[Any] = (shape.data is None and _elements_of(shape)) or []
    if not any(isinstance(size, Value) for size in sizes):
        return None
    for axis, size in enumerate(sizes[: x.ndim] if copies_zeros else ()):
        if isinstance(size, Value):
            sizes[axis] = (size == 0).where(Value.lift(x.dims[axis]), size)
        elif size == 0:
            sizes[axis] = x.dims[axis]
    if not any(isinstance(size, int) and size == -1 for size in sizes):
        others = functools.reduce(operator.mul, (abs(Value.lift(size)) for size in sizes))
        left = Value.lift(x.element_count) // others.maximum(1)
        sizes = [(n == -1).where(left, n) if isinstance(n, Value) else n for n in sizes]
    return dims.as_shape(sizes)


def _partly(node: Value, operands: list[Array]) -> Array:
    own = each(lambda i: _Computed(node, i), np.arange(int(node.element_count)).reshape(node.dims))

    def element(computed: _Computed, *numbers: Any) -> Any:
        if node.op.name == "where" and isinstance(numbers[0], int):
            return numbers[1] if numbers[0] else numbers[2]
        if not any(isinstance(number, _Computed) for number in numbers):
            with contextlib.suppress(Inexpressible):
                return np.asarray(evaluate(node, [np.array(x, object) for x in numbers])).item()
        return computed

    if operands and node.op.elementwise:
        return each(element, own, *operands)
    if operands and (node.op.only_moves_data or node.op.name == "concatenate"):
        with contextlib.suppress(Inexpressible):
            return np.asarray(evaluate(node, operands), dtype=object)
    return own
