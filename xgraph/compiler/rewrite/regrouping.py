"""Follows axes through reshapes, which only split and merge them."""

from __future__ import annotations

import itertools

from xgraph.compiler.rewrite.engine import Uses
from xgraph.compiler.rewrite.fold import moves_elements, reshaped
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.node import MAX_RANK
from xgraph.ops.shape import RESHAPE, TRANSPOSE, inverse
from xgraph.value import Value

#: No longer chain of reshapes and transposes is followed, which keeps the work linear.
_LONGEST_CHAIN = 12


def axis_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of old and new axes that a reshape turns into each other. Omits sizes of 1."""
    old_axes, new_axes = ([i for i, dim in enumerate(s) if dim != 1] for s in (old, new))
    new_ends = {dims.product(new[: axis + 1]): n for n, axis in enumerate(new_axes[:-1], 1)}
    cuts = [(0, 0)]
    for n, axis in enumerate(old_axes[:-1], 1):
        if end := new_ends.get(dims.product(old[: axis + 1])):
            cuts.append((n, end))
    cuts.append((len(old_axes), len(new_axes)))
    return [(old_axes[a:b], new_axes[c:d]) for (a, c), (b, d) in itertools.pairwise(cuts)]


def regrouped_shape(operand: Shape, old: Shape, new: Shape) -> Shape | None:
    """The shape in which an operand that is broadcast to `old` is broadcast alike to `new`."""
    if 0 in old or 0 in new:
        return None
    operand, shape = (1,) * (len(old) - len(operand)) + operand, list(new)
    for old_axes, new_axes in axis_groups(old, new):
        if all(operand[axis] == 1 for axis in old_axes):
            shape = [1 if axis in new_axes else size for axis, size in enumerate(shape)]
        elif any(operand[axis] != old[axis] for axis in old_axes):
            return None
    return tuple(shape)


def as_one_transpose(node: Value, uses: Uses) -> Value | None:
    """A chain of transposes and reshapes that leaves rows whole in the end, as one copy of rows.

    Models that are written channels-first use such a chain to cut images into patches.
    """
    chain = [node]
    while (x := chain[-1].inputs[0]).op in (RESHAPE, TRANSPOSE) and uses(x) == 1:
        if len(chain) == _LONGEST_CHAIN:
            break
        chain.append(x)
    if sum(step.op is TRANSPOSE and moves_elements(step) for step in chain) < 2:
        return None
    if any(v.quant != node.quant or 0 in v.dims for v in (x, *chain)):
        return None
    if node.quant and not node.quant.per_tensor:
        return None
    # Each axis is a list of factors. A factor is a size, and a key that sorts as it lies in x.
    axes: list[list[_Factor]] | None
    axes = [[((axis,), size)] * (size != 1) for axis, size in enumerate(x.dims)]
    for step in reversed(chain):
        if step.op is TRANSPOSE:
            axes = [axes[axis] for axis in step.attrs["axes"]]
        elif (axes := _cut(list(itertools.chain(*axes)), step.dims)) is None:
            return None
    factors = list(itertools.chain(*axes))
    order = sorted(range(len(factors)), key=lambda i: factors[i][0])
    if len(factors) > MAX_RANK or order[-1] != len(factors) - 1:
        return None
    split = reshaped(x, tuple(factors[i][1] for i in order))
    return split.transpose(inverse(order)).reshape(node.dims)


_Factor = tuple[tuple[int, ...], Dim]


def _cut(factors: list[_Factor], shape: Shape) -> list[list[_Factor]] | None:
    """The factors that make up each axis, if none is cut unevenly."""
    axes = []
    for size in shape:
        axis = []
        while size != 1:
            if not factors:
                return None
            key, length = factors.pop(0)
            if (rest := dims.exact_quotient(size, length)) is not None:
                axis.append((key, length))
                size = rest
            elif (rest := dims.exact_quotient(length, size)) is not None:
                axis.append(((*key, 0), size))
                factors.insert(0, ((*key, 1), rest))
                size = 1
            else:
                return None
        axes.append(axis)
    return None if factors else axes
