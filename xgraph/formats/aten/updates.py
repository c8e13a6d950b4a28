"""Operators that give a tensor with some of its elements replaced.

They write in the tensor's own dtype, so that a narrow cache is not converted as a whole.
"""

from __future__ import annotations

from xgraph.formats.aten.arithmetic import typed, where
from xgraph.formats.aten.table import Declared, Picks, rule, scalar_as_vector
from xgraph.formats.composites import element_key, positions
from xgraph.formats.empty_extremes import worst
from xgraph.formats.foreign import require
from xgraph.formats.narrow_floats import widened
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ops.method import axis_of
from xgraph.ops.shape import inverse
from xgraph.value import Value


def index_key(picks: Picks) -> tuple[Value | slice, ...]:
    return tuple(slice(None) if pick is None else pick for pick in picks)


def strided_positions(shape: Shape, strides: Shape, offset: Dim | None) -> Value:
    require(len(shape) == len(strides), "give a stride for each size")
    places = Value.lift(offset or 0)
    for size, stride in zip(shape, strides, strict=True):
        places = places.expand_dims(-1) + Value.new_range(0, size, stride)
    return places


@rule("index_put", "_unsafe_index_put")
def _index_put(x: Declared, picks: Picks, updates: Value, accumulate: bool = False) -> Value:
    given = [(axis, pick) for axis, pick in enumerate(picks) if pick is not None]
    if len(given) == 1 and given[0][1].dtype == dtypes.BOOL:
        ((axis, mask),) = given
        after = x.ndim - axis - mask.ndim
        # Where every chosen element gets the same, their count does not matter.
        if after >= 0 and all(size == 1 for size in updates.dims[: max(updates.ndim - after, 0)]):
            old = widened(x)
            new = updates.reshape(updates.dims[max(updates.ndim - after, 0) :]).astype(old.dtype)
            mask = mask.reshape(*mask.dims, *[1] * after)
            return where(mask, old + new if accumulate else new, old, dtype=old.dtype)
    chosen = x.at[index_key(picks)]
    return (chosen.add if accumulate else chosen.set)(updates.astype(x.dtype))


@rule("slice_scatter")
def _slice_scatter(
    x: Declared, updates: Value, axis: int, start: Dim | None, end: Dim | None, step: int
) -> Value:
    before = (slice(None),) * axis_of(axis, x.ndim)
    return x.at[(*before, slice(start, end, step))].set(updates.astype(x.dtype))


@rule("select_scatter")
def _select_scatter(x: Declared, updates: Value, axis: int, index: Dim) -> Value:
    return x.at[(*(slice(None),) * axis_of(axis, x.ndim), index)].set(updates.astype(x.dtype))


@rule("diagonal_scatter")
def _diagonal_scatter(x: Declared, updates: Value, offset: int, first: int, second: int) -> Value:
    require(updates.ndim, "the diagonal must have an axis")
    pair = axis_of(first, x.ndim), axis_of(second, x.ndim)
    order = [*(axis for axis in range(x.ndim) if axis not in pair), *pair]
    rows, columns = (positions(updates.dims[-1]) + max(n, 0) for n in (-offset, offset))
    result = x.transpose(order).at[..., rows, columns].set(updates.astype(x.dtype))
    return result.transpose(inverse(order))


@rule("as_strided_scatter")
def _as_strided_scatter(
    x: Declared, updates: Value, shape: Shape, strides: Shape, offset: Dim | None
) -> Value:
    places = strided_positions(shape, strides, offset)
    return x.flatten().at[places].set(updates.astype(x.dtype)).reshape(x.dims)


@rule("masked_scatter")
def _masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    chosen = mask.broadcast_to(dims.broadcast_shapes(x.dims, mask.dims))
    # An element more serves the places that take none, even from an empty source.
    return chosen.where(
        source.flatten().pad([(1, 0)]).take(chosen.cumsum().reshape(chosen.dims)), x
    )


_COMBINATIONS: dict[str | None, str] = {
    None: "set",
    **dict.fromkeys(["add", "sum", "mean"], "add"),
    **dict.fromkeys(["multiply", "prod"], "multiply"),
    "amax": "max",
    "amin": "min",
}


@rule("scatter", "scatter_reduce")
@scalar_as_vector
def _scatter(
    x: Declared,
    axis: int,
    indices: Value,
    source: Value | float | Dim,
    reduction: str | None = None,
    include_self: bool = True,
) -> Value:
    """The source may be larger than the indices."""
    require(reduction in _COMBINATIONS, f"the reduction {reduction!r:.40} is unknown")
    if 0 in indices.dims:
        return x
    if reduction:
        x = x.astype(dtypes.INT32) if x.dtype == dtypes.BOOL else widened(x)
    indices, updates = indices if indices.ndim else indices.reshape(1), typed(source, x.dtype)
    if updates.ndim:
        require(updates.ndim == indices.ndim, "the source must have the rank of the indices")
        updates = updates.slice([0] * indices.ndim, indices.dims)
    key, combine = element_key(x, indices, axis), _COMBINATIONS[reduction]
    if not include_self:
        neutral = {"add": 0, "multiply": 1}.get(combine, worst(x.dtype, combine == "max"))
        x = x.at[key].set(neutral)
    result: Value = getattr(x.at[key], combine)(updates)
    if reduction != "mean":
        return result
    counts = typed(int(include_self), x.dtype).broadcast_to(x.dims).at[key].add(1).maximum(1)
    return result / counts if x.dtype in dtypes.FLOATS else result // counts


@rule("histc")
def _histogram(x: Value, bins: int, low: float, high: float) -> Value:
    require(low < high and bins > 0, "the bins need a range that is not empty")
    numbers = x.flatten().astype(dtypes.FLOAT32)
    chosen = ((numbers - low) * bins / (high - low)).astype(dtypes.INT64).minimum(bins - 1)
    places = ((numbers >= low) & (numbers <= high)).where(chosen, bins)
    return Value.lift(0).broadcast_to((bins + 1,)).at[places].add(1)[:bins]


@rule("scatter_add")
def _scatter_add(x: Declared, axis: int, indices: Value, source: Value) -> Value:
    return _scatter(x, axis, indices, source, "add")
