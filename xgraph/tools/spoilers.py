"""Finds which of the nodes that make NaNs or infinities are the cause of those in the outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from xgraph import reference
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dtypes
from xgraph.ir.quant import DYNAMIC
from xgraph.value import Value

#: Each trial runs the reference.
_MOST_TRIALS = 16


def non_finite_count(value: Value, contents: Any) -> int:
    if value.dtype not in dtypes.FLOATS:
        return 0
    with np.errstate(invalid="ignore"):
        return int(np.count_nonzero(~np.isfinite(contents)))


def has_nan(value: Value, contents: Any) -> bool:
    with np.errstate(invalid="ignore"):
        return value.dtype in dtypes.FLOATS and bool(np.isnan(contents).any())


def spoilers(
    graph: Graph, contents: Mapping[Value, Any], suspects: Collection[Value]
) -> set[Value]:
    """`contents` has every value of one run."""
    spoiled = _traced(graph, contents)
    suspects = [value for value in suspects if value in spoiled]
    # A mask's infinities meet an overflow's on their way, so only a trial tells the two apart.
    roots = {x for x in suspects if not any(operand in spoiled for operand in x.inputs)}
    if not 1 < len(roots) <= _MOST_TRIALS:
        return set(suspects)
    try:
        least = _damage(graph, contents, roots, None)
        harmless = {root for root in roots if _damage(graph, contents, roots, root) <= least}
    except Error:  # Other numbers may lead to a bad index.
        return set(suspects)
    return set(suspects) - harmless or set(suspects)


def _traced(graph: Graph, contents: Mapping[Value, Any]) -> set[Value]:
    """The values from which a path of non-finite ones leads to an output."""
    found: set[Value] = set()
    stack = [*(port.value for port in graph.outputs), *_hidden_nans(graph, contents)]
    while stack:
        value = stack.pop()
        if value not in found and (
            value.quant is DYNAMIC or non_finite_count(value, contents[value])
        ):
            found.add(value)
            stack += value.inputs
    return found


def _hidden_nans(graph: Graph, contents: Mapping[Value, Any]) -> list[Value]:
    """The floats with NaNs that integer outputs, such as an argmax, are made from."""
    integers = {port.value for port in graph.outputs if port.value.dtype.kind in "iu"}
    found = []
    for value in reversed(graph.values):
        if value in integers:
            integers.update(x for x in value.inputs if x.dtype.kind in "iu")
            found += [x for x in value.inputs if has_nan(x, contents[x])]
    return found


def _damage(
    graph: Graph, contents: Mapping[Value, Any], roots: set[Value], kept: Value | None
) -> int:
    """The outputs' non-finite elements, if all the roots but one gave finite numbers."""
    changed: dict[Value, Any] = {}
    for value in graph.values:
        if value is kept:
            continue
        if value in roots:
            changed[value] = np.where(np.isfinite(contents[value]), contents[value], 1)
            changed[value] = changed[value].astype(value.dtype)
        elif any(operand in changed for operand in value.inputs):
            operands = [changed.get(operand, contents[operand]) for operand in value.inputs]
            changed[value] = reference.evaluate(value, operands)
    results = (port.value for port in graph.outputs)
    return sum(non_finite_count(x, changed.get(x, contents[x])) for x in results)
