"""Branches, loops and sequences. A graph has no sequences, so those are resolved on import."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence

from xgraph import control_flow
from xgraph.compiler.rewrite.sizes import sizes_in
from xgraph.control_flow import Step
from xgraph.errors import Error
from xgraph.formats.onnx.operands import Body, NotConstant, Operand, constant, plain, shape
from xgraph.formats.onnx.probing import Blocked
from xgraph.formats.onnx.rules.shape import split_sizes
from xgraph.formats.onnx.rules.squeeze import squeezing_branch
from xgraph.formats.onnx.table import rule
from xgraph.ir import dims
from xgraph.ir.node import Ints
from xgraph.value import Value

MAX_ITERATIONS = 10_000


def check_iterations(count: dims.Dim) -> int:
    if not isinstance(count, int) or count > MAX_ITERATIONS:
        raise Error(f"a sequence needs a fixed length of up to {MAX_ITERATIONS}")
    return count


def _stacked(steps: Sequence[Operand], axis: int = 0) -> Value:
    if not steps:
        raise Error("there is nothing to join")
    first, *others = map(plain, steps)
    return first.stack(*others, axis=axis)


@rule("If")
def branch(
    condition: Value, *, then_branch: Body, else_branch: Body, squeezes: bool
) -> tuple[Operand, ...]:
    with contextlib.suppress(NotConstant):
        condition = Value.lift(constant(condition))
    if condition.data is not None:
        return tuple((then_branch if condition.data.item() else else_branch)([]))
    if (whole := squeezing_branch(condition, then_branch, else_branch, squeezes)) is not None:
        return (whole,)
    branches = (functools.partial(_tensors, body, []) for body in (then_branch, else_branch))
    return tuple(control_flow.cond(condition, *branches, shapes_may_differ=True))


def _tensors(body: Body, operands: Sequence[Operand]) -> list[Value]:
    return list(map(plain, body(operands)))


@rule("Loop")
def loop(
    count: Value | None = None,
    condition: Value | None = None,
    *carried: Operand,
    body: Body,
    outputs: int,
) -> tuple[Operand, ...]:
    sizes = None if count is None else sizes_in(count)
    limit = count if sizes is None else dims.maximum(sizes.item(), 0)

    def step(number: Value, values: list[Value]) -> Step:
        # While the body runs, the condition holds.
        going, *results = _tensors(body, [number, Value.lift(True), *values])
        repeats = None if condition is None else going
        return Step(results[: len(values)], results[len(values) :], repeats)

    try:
        if any(isinstance(x, list) for x in carried):
            raise Error("a loop that carries a sequence needs a fixed count of steps")
        last, stacks = control_flow.loop(
            step, list(map(plain, carried)), count=limit, enters=condition, shapes_may_differ=True
        )
    except (Error, Blocked) as error:
        # A body may need the step's number as a constant, as for a position in a sequence.
        with contextlib.suppress(Error):
            if isinstance(limit, int) and limit <= MAX_ITERATIONS:
                return _unrolled(limit, condition, carried, body, outputs)
        raise error from None
    return *last, *stacks


def _unrolled(
    count: int, condition: Operand, carried: Sequence[Operand], body: Body, outputs: int
) -> tuple[Operand, ...]:
    going: Operand = Value.lift(True) if condition is None else condition
    steps = []
    for step in range(count):
        if condition is not None and not constant(going).item():
            break
        going, *results = body([Value.lift(step), going, *carried])
        carried = tuple(results[: len(carried)])
        steps.append(results[len(carried) :])
    return *carried, *(_stacked([step[i] for step in steps]) for i in range(outputs - len(carried)))


@rule("Scan")
def scan(
    *operands: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Operand, ...]:
    if not 0 < num_scan_inputs <= len(operands):
        raise Error(f"num_scan_inputs cannot be {num_scan_inputs}")
    states, inputs = operands[:-num_scan_inputs], operands[-num_scan_inputs:]

    def step(carried: list[Value], rows: list[Value]) -> Step:
        results = _tensors(body, [*carried, *rows])
        return Step(results[: len(carried)], results[len(carried) :])

    def turned(
        values: Sequence[Value], axes: Ints, directions: Ints
    ) -> Iterable[tuple[Value, int, int]]:
        usual = (0,) * len(values)
        return zip(values, axes or usual, directions or usual, strict=True)

    xs = [
        (x.flip(axis) if back else x).moveaxis(axis, 0)
        for x, axis, back in turned(inputs, scan_input_axes, scan_input_directions)
    ]
    last, stacks = control_flow.scan(step, states, xs)
    return *last, *(
        (y.flip(0) if back else y).moveaxis(0, axis)
        for y, axis, back in turned(stacks, scan_output_axes, scan_output_directions)
    )


@rule("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Value]:
    """The first value to be inserted brings its dtype with it."""
    return []


@rule("SequenceConstruct")
def sequence_construct(*items: Value) -> list[Value]:
    return list(items)


@rule("SequenceLength")
def sequence_length(sequence: list[Value]) -> Value:
    return Value.lift(len(sequence))


def _position(position: int, length: int, last: int) -> int:
    if not -length <= position <= last:
        raise Error(f"position {position} is out of range for a sequence of {length}")
    return position + length if position < 0 else position


@rule("SequenceAt")
def sequence_at(sequence: list[Value], position: int) -> Value:
    return sequence[_position(position, len(sequence), len(sequence) - 1)]


@rule("SequenceInsert")
def sequence_insert(sequence: list[Value], item: Value, position: int | None = None) -> list[Value]:
    end = len(sequence)
    index = end if position is None else _position(position, end, end)
    return [*sequence[:index], item, *sequence[index:]]


@rule("SequenceErase")
def sequence_erase(sequence: list[Value], position: int = -1) -> list[Value]:
    index = _position(position, len(sequence), len(sequence) - 1)
    return sequence[:index] + sequence[index + 1 :]


@rule("SequenceMap")
def sequence_map(
    first: list[Value], *others: Operand, body: Body, outputs: int
) -> tuple[list[Value], ...]:
    """Each call takes an item of every sequence, and the whole of every tensor."""
    columns = (x if isinstance(x, list) else [x] * len(first) for x in others)
    calls = [_tensors(body, items) for items in zip(first, *columns, strict=True)]
    return tuple([call[i] for call in calls] for i in range(outputs))


@rule("ConcatFromSequence")
def concat_from_sequence(sequence: list[Value], *, axis: int, new_axis: bool) -> Value:
    if new_axis or not sequence:
        return _stacked(sequence, axis)
    return sequence[0].concatenate(*sequence[1:], axis=axis)


@rule("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int, keepdims: bool
) -> list[Value]:
    if split is not None and split.ndim:
        return split_sizes(x, shape(split), axis)
    total, size = x.dims[axis], 1 if split is None else shape(split)[0]
    count = check_iterations(dims.ceil_divide(total, size))
    parts = split_sizes(x, tuple(dims.minimum(size, total - size * i) for i in range(count)), axis)
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


@rule("Optional")
def optional(x: Operand = None, *, type: Operand = None) -> Operand:
    return x


@rule("OptionalHasElement")
def optional_has_element(x: Operand = None) -> Value:
    return Value.lift(x is not None)


@rule("OptionalGetElement")
def optional_get_element(x: Operand) -> Operand:
    if x is None:
        raise Error("the optional is empty")
    return x
