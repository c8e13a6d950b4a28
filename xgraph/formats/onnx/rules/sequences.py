"""Sequences. Each stays a list of values for as long as import knows its length and positions."""

from __future__ import annotations

from collections.abc import Sequence

from xgraph.compiler.rewrite.sizes import sizes_in
from xgraph.errors import Error
from xgraph.formats.onnx.crossing import is_sequence
from xgraph.formats.onnx.operands import Body, Items, Operand, dim, plain, shape
from xgraph.formats.onnx.packed import ItemType, Packed
from xgraph.formats.onnx.rules.control import MAX_ITERATIONS, rolled, stacked
from xgraph.formats.onnx.rules.shape import split_sizes
from xgraph.formats.onnx.table import rule
from xgraph.ir import dims, dtypes
from xgraph.ops.control import whole_number
from xgraph.ops.method import axis_of
from xgraph.value import Value


def _packed(sequence: Items) -> Packed:
    if not sequence:
        raise Error("the sequence is empty")
    return Packed.of(sequence) if isinstance(sequence, list) else sequence


def _fixed_index(position: Value, length: int, last: int) -> int | None:
    """The index from the start, or None if only a run knows it."""
    sizes = sizes_in(position)
    if sizes is None or not isinstance(index := sizes.item(), int):
        return None
    if not -length <= index <= last:
        raise Error(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


@rule("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> Items:
    """The first value to be inserted brings its dtype with it."""
    return []


@rule("SequenceConstruct")
def sequence_construct(*items: Value) -> Items:
    return list(items)


@rule("SequenceLength")
def sequence_length(sequence: Items) -> Value:
    return Value.lift(len(sequence)) if isinstance(sequence, list) else sequence.length


@rule("SequenceAt")
def sequence_at(sequence: Items, position: Value) -> Value:
    if isinstance(sequence, list):
        index = _fixed_index(position, len(sequence), len(sequence) - 1)
        if index is not None:
            return sequence[index]
    return _packed(sequence).at(whole_number(position))


@rule("SequenceInsert")
def sequence_insert(sequence: Items, item: Value, position: Value | None = None) -> Items:
    if isinstance(sequence, list):
        end = len(sequence)
        index = end if position is None else _fixed_index(position, end, end)
        if index is not None:
            return [*sequence[:index], item, *sequence[index:]]
        sequence = Packed.of(sequence, ItemType.of(item))
    if position is None:
        return sequence.appended(item)
    return sequence.inserted(item, whole_number(position))


@rule("SequenceErase")
def sequence_erase(sequence: Items, position: Value | None = None) -> Items:
    position = Value.lift(-1) if position is None else position
    if isinstance(sequence, list):
        index = _fixed_index(position, len(sequence), len(sequence) - 1)
        if index is not None:
            return sequence[:index] + sequence[index + 1 :]
    return _packed(sequence).erased(whole_number(position))


@rule("SequenceMap")
def sequence_map(first: Items, *others: Operand, body: Body, outputs: int) -> tuple[Operand, ...]:
    """Each call takes an item of every sequence, and the whole of every tensor."""

    def step(operands: Sequence[Operand]) -> list[Operand]:
        number, going, *results = operands
        items = [sequence_at(x, number) if is_sequence(x) else x for x in (first, *others)]  # type: ignore[arg-type]
        return [going, *map(sequence_insert, results, map(plain, body(items)))]  # type: ignore[arg-type]

    results: list[Operand] = [[] for _ in range(outputs)]
    if isinstance(first, Packed):
        return rolled(first.count, None, results, step)
    if any(isinstance(x, list) and len(x) != len(first) for x in others):
        raise Error("the sequences differ in length")
    for number in range(len(first)):
        _, *results = step([Value.lift(number), None, *results])
    return tuple(results)


@rule("ConcatFromSequence")
def concat_from_sequence(sequence: Items, *, axis: int, new_axis: bool) -> Value:
    if isinstance(sequence, Packed):
        rank = len(sequence.item_type.sizes) + new_axis
        return sequence.concatenated(axis_of(axis, rank), new_axis)
    if new_axis or not sequence:
        return stacked(sequence, axis)
    return sequence[0].concatenate(*sequence[1:], axis=axis)


@rule("SplitToSequence")
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int, keepdims: bool) -> Items:
    axis = axis_of(axis, x.ndim)
    # The standard ignores `keepdims` beside a split. PyTorch's unbind needs it beside a split of 1.
    keepdims = keepdims or (split is not None and (split.ndim > 0 or dim(split) != 1))
    if split is not None and split.ndim:
        if isinstance(split.dims[0], int):
            return split_sizes(x, shape(split), axis)
        # PyTorch's repeat_interleave splits by a vector of ones, and needs the parts' size.
        repeated = split.inputs[0] if split.op.name == "broadcast_to" else split
        size = dim(repeated) if repeated.element_count == 1 else None
        return Packed.split(x, axis, split.astype(dtypes.INT64), size, keepdims)
    total, size = x.dims[axis], 1 if split is None else dim(split)
    count = dims.ceil_divide(total, size)
    if not isinstance(count, int) or count > MAX_ITERATIONS:
        sizes = (Value.lift(total) - Value.new_range(0, count, 1) * size).minimum(size)
        return Packed.split(x, axis, sizes, size if count * size == total else None, keepdims)
    parts = split_sizes(x, tuple(dims.minimum(size, total - size * i) for i in range(count)), axis)
    return parts if keepdims else [part.squeeze(axis) for part in parts]
