"""Sequences whose length only a run knows, as the tensors that a graph can hold."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from xgraph import control_flow
from xgraph.compiler.rewrite.computed_sizes import shape_in
from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import DType
from xgraph.ops.control import found_size
from xgraph.value import Value


@attrs.frozen
class ItemType:
    """What the items of a sequence share. A size is None if it may differ between them."""

    dtype: DType
    sizes: tuple[Dim | None, ...]

    @classmethod
    def of(cls, item: Value) -> ItemType:
        return cls(item.dtype, item.dims)

    def merged(self, other: ItemType) -> ItemType:
        if (self.dtype, len(self.sizes)) != (other.dtype, len(other.sizes)):
            raise Error(
                "the items of a sequence need one dtype and rank, unless its length and the"
                " positions in it are fixed"
            )
        pairs = zip(self.sizes, other.sizes, strict=True)
        return ItemType(self.dtype, tuple(a if a == b else None for a, b in pairs))

    def shape(self, computed: Value) -> list[Dim]:
        """Its sizes, with those of a vector in the place of the unknown ones."""
        return [found_size(computed[i]) if n is None else n for i, n in enumerate(self.sizes)]


@attrs.frozen(eq=False)
class Packed:
    """Both buffers have spare room, so that appending an item costs only that item."""

    item_type: ItemType
    #: The flattened items in any order, and the count of these elements that are in use.
    elements: Value
    used: Value
    #: A row for each item: where its elements start, and then its shape.
    table: Value
    length: Value

    @classmethod
    def of(cls, items: Sequence[Value], item_type: ItemType | None = None) -> Packed:
        item_type = functools.reduce(
            ItemType.merged, [*filter(None, [item_type]), *map(ItemType.of, items)]
        )
        rows, used = [], dims.as_dim(0)
        for item in items:
            rows.append(_row(used, *item.dims))
            used += item.element_count
        # Neither buffer is ever empty, so that a body that reads them can be built.
        first, *others = *(item.flatten() for item in items), Value.lift([0], item_type.dtype)
        table = _row(*[0] * (1 + len(item_type.sizes)))
        return cls(
            item_type,
            first.concatenate(*others),
            Value.lift(used),
            rows[0].concatenate(*rows[1:]) if rows else table,
            Value.lift(len(items)),
        )

    @classmethod
    def split(cls, x: Value, axis: int, sizes: Value, size: Dim | None, keepdims: bool) -> Packed:
        """The parts of x that have these sizes along an axis. `size` is theirs, if it is known."""
        outer, inner = dims.product(x.dims[:axis]), dims.product(x.dims[axis + 1 :])
        holds = (sizes.sum() == x.dims[axis]) & (sizes >= 0).all()
        sizes = sizes + _checked(Value.lift(0), holds)
        starts = (sizes.cumsum() - sizes) * (outer * inner)
        elements = x.flatten()
        if outer != 1:
            places = _places(starts, sizes * inner, outer, x.dims[axis] * inner)
            elements = elements.at[places.flatten()].set(elements)
        shape = (*x.dims[:axis], *[size] * keepdims, *x.dims[axis + 1 :])
        columns = [Value.lift(n).broadcast_to(sizes.dims) for n in x.dims]
        columns[axis : axis + 1] = [sizes] * keepdims
        return cls(
            ItemType(x.dtype, shape),
            elements,
            Value.lift(x.element_count),
            starts.stack(*columns, axis=1),
            Value.lift(sizes.dims[0]),
        )

    @property
    def tensors(self) -> list[Value]:
        return [self.elements, self.used, self.table, self.length]

    @functools.cached_property
    def count(self) -> Dim:
        """The length as a size."""
        found = shape_in(self.length, found_size)
        assert found is not None
        return found[0]

    def at(self, position: Value) -> Value:
        row = self._rows().gather(position)
        shape = self.item_type.shape(row[1:])
        return self.elements.gather(row[0] + _range(dims.product(shape))).reshape(shape)

    def appended(self, item: Value) -> Packed:
        return Packed(
            self.item_type.merged(ItemType.of(item)),
            _written(self.elements, self.used, item.flatten()),
            self.used + item.element_count,
            _written(self.table, self.length, _row(self.used, *item.dims)),
            self.length + 1,
        )

    def inserted(self, item: Value, position: Value) -> Packed:
        index = (position < 0).where(position + self.length, position)
        index = _checked(index, (index >= 0) & (index <= self.length))
        longer = self.appended(item)
        rows = _range(longer.table.dims[0])
        order = (rows == index).where(self.length, (rows > index).where(rows - 1, rows))
        return attrs.evolve(longer, table=longer.table.gather(order))

    def erased(self, position: Value) -> Packed:
        index, rows = _range(self.count).gather(position), _range(self.table.dims[0])
        order = (rows < index).where(rows, (rows + 1).minimum(self.length - 1))
        length = self.length - (index >= 0).astype(dtypes.INT64)  # The index is checked if used.
        return attrs.evolve(self, table=self.table.gather(order), length=length)

    def concatenated(self, axis: int, new_axis: bool) -> Value:
        """A run raises an error if there is no item, or if the items' other sizes differ."""
        rows = self._rows()
        starts, shapes, first = rows[:, 0], rows[:, 1:], rows.gather(0)[1:]
        differs = shapes != first
        if new_axis:
            shape = self.item_type.shape(first)
            sizes, total = Value.lift(1).broadcast_to(starts.dims), self.count
        else:
            differs &= np.arange(len(self.item_type.sizes)) != axis
            shape = self.item_type.shape(first)
            sizes, size = shapes[:, axis], self.item_type.sizes[axis]
            total = found_size(sizes.sum()) if size is None else self.count * size
            del shape[axis]
        outer, inner = dims.product(shape[:axis]), dims.product(shape[axis:])
        starts += _checked(Value.lift(0), ~differs.any())
        places = _places(starts, sizes * inner, outer, total * inner)
        return self.elements.gather(places).reshape(*shape[:axis], total, *shape[axis:])

    def _rows(self) -> Value:
        return self.table.slice((0, 0), (self.count, self.table.dims[1]))


def _range(count: Dim) -> Value:
    return Value.new_range(0, count, 1)


def _row(*numbers: Dim | Value) -> Value:
    first, *others = map(Value.lift, numbers)
    return first.stack(*others).expand_dims(0)


def _checked(number: Value, holds: Value) -> Value:
    """The number, which must not be negative. A run raises an error unless `holds`."""
    return Value.lift(found_size(holds.where(number, -1)))


def _written(buffer: Value, start: Value, rows: Value) -> Value:
    """The buffer with these rows from `start` on. If they do not fit, it first doubles."""
    capacity, count = buffer.dims[0], rows.dims[0]
    added = [(0, capacity + count), *[(0, 0)] * (buffer.ndim - 1)]
    (room,) = control_flow.cond(
        start + count <= capacity,
        lambda: [buffer],
        lambda: [buffer.pad(added)],
        shapes_may_differ=True,
    )
    return room.at[start + _range(count)].set(rows)


def _places(starts: Value, widths: Value, height: Dim, width: Dim) -> Value:
    """Where each element of a matrix lies, if its parts of these widths are stored one by one."""
    ends = widths.cumsum()
    parts = Value.lift(0).broadcast_to((width + 1,)).at[ends].add(1).cumsum().slice((0,), (width,))
    top = (starts - ends + widths).gather(parts) + _range(width)
    return top + _range(height).expand_dims(1) * widths.gather(parts)
