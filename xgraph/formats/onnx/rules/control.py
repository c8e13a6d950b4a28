"""Branches, loops and optionals."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence

from xgraph import control_flow
from xgraph.compiler.rewrite.sizes import sizes_in
from xgraph.control_flow import Step
from xgraph.errors import Error
from xgraph.formats.onnx.crossing import Crossing, is_sequence
from xgraph.formats.onnx.operands import Body, NotConstant, Operand, constant, plain
from xgraph.formats.onnx.probing import Blocked
from xgraph.formats.onnx.rules.squeeze import squeezing_branch
from xgraph.formats.onnx.table import rule
from xgraph.ir import dims
from xgraph.ir.node import Ints
from xgraph.value import Value

MAX_ITERATIONS = 10_000


def stacked(steps: Sequence[Operand], axis: int = 0) -> Value:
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
    crossing = Crossing()

    def tensors(body: Body) -> list[Value]:
        return crossing.tensors(body([]))

    def record() -> list[Value]:
        branches = (functools.partial(tensors, body) for body in (then_branch, else_branch))
        return control_flow.cond(condition, *branches, shapes_may_differ=True)

    return tuple(crossing.operands(crossing.settled(record)))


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
    ways = [functools.partial(rolled, limit, condition, carried, body)]
    if isinstance(limit, int) and limit <= MAX_ITERATIONS:
        # Unrolled, a sequence keeps a fixed length, and a body has its step's number as a constant.
        unrolled = functools.partial(_unrolled, limit, condition, carried, body, outputs)
        ways.insert(0 if any(map(is_sequence, carried)) else 1, unrolled)
    try:
        return ways[0]()
    except (Error, Blocked) as error:
        for way in ways[1:]:
            with contextlib.suppress(Error):
                return way()
        raise error from None


def rolled(
    count: dims.Dim | Value | None, condition: Value | None, carried: Sequence[Operand], body: Body
) -> tuple[Operand, ...]:
    crossing, going = Crossing(), Value.lift(True)  # While the body runs, the condition holds.
    crossing.learn(carried)
    if any(isinstance(x, list) and not x for x in carried):
        # Later steps may read what the first one puts into an empty sequence.
        with contextlib.suppress(Error, Blocked):
            crossing.learn(body([Value.lift(0), going, *carried])[1 : 1 + len(carried)])

    def step(number: Value, values: list[Value]) -> Step:
        goes_on, *results = body([number, going, *crossing.operands(values)])
        updates, rows = results[: len(carried)], results[len(carried) :]
        repeats = None if condition is None else plain(goes_on)
        return Step(crossing.tensors(updates), list(map(plain, rows)), repeats)

    last, stacks = crossing.settled(
        lambda: control_flow.loop(
            step, crossing.tensors(carried), count=count, enters=condition, shapes_may_differ=True
        )
    )
    return *crossing.operands(last), *stacks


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
    return *carried, *(stacked([step[i] for step in steps]) for i in range(outputs - len(carried)))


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
        results = list(map(plain, body([*carried, *rows])))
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
