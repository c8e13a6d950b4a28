"""Records branches and loops, by calling the functions that give their parts."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from xgraph.errors import Error
from xgraph.graph import in_order
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.naming import draft
from xgraph.ir.node import INPUT, Node, recording
from xgraph.ops.control import COND, LOOP, PARAMETER, RESULT, found_size, needs
from xgraph.ops.method import Operand
from xgraph.ops.size_checks import LENGTH_CHECK, ROW_CHECK, checked_size
from xgraph.value import Value

#: The rows that a stack of unknown height starts with.
_FIRST_ROWS = 16
_CARRIED = "the loop carries {}, but its body gives {}"


class Step(NamedTuple):
    """What a loop's body gives."""

    updates: Sequence[Value]
    #: Each is stacked along a new first axis.
    rows: Sequence[Value] = ()
    #: None in a loop that only counts.
    repeats: Value | None = None


#: From the number of the step and the carried values.
Body: TypeAlias = Callable[[Value, list[Value]], Step]


def cond(
    predicate: Value,
    if_true: Callable[[], Sequence[Operand]],
    if_false: Callable[[], Sequence[Operand]],
    *,
    shapes_may_differ: bool = False,
) -> list[Value]:
    """The results of the branch that the predicate picks."""
    chosen = _truth(predicate)
    if predicate.data is not None:
        return list(map(Value.lift, (if_true if predicate.data.item() else if_false)()))
    with recording() as inner:
        pairs = [Value.lift_together(*two) for two in zip(if_true(), if_false(), strict=True)]
        models, others = ([pair[side] for pair in pairs] for side in range(2))
        _check_alike(models, others, shapes_may_differ, "the branches give {} and {}")
        axes = [(i, axis) for i, (a, b) in enumerate(pairs) for axis in _changed_axes(a, b)]
        firsts, seconds = ([*map(_real, side), *_sizes(side, axes)] for side in (models, others))
    if not models:
        return []
    operands = [*firsts, *seconds]
    node = Value.apply(COND, chosen, *operands, *_outer(operands, inner), results=len(firsts))
    return _results(node, [a if _is_stored_alike(a, b) else _real(a) for a, b in pairs], axes)


def loop(
    body: Body,
    initial: Sequence[Value],
    *,
    count: Dim | Value | None = None,
    enters: Value | None = None,
    shapes_may_differ: bool = False,
) -> tuple[list[Value], list[Value]]:
    """The carried values after the last step, and the stacks of the steps' rows.

    It takes at most `count` steps. It takes none unless it `enters`.
    """
    zero, enters = Value.lift(0), _unless_true(enters)
    if enters is None and isinstance(count, int) and count == 1:
        step = body(zero, list(initial))
        _check_alike(initial, step.updates, shapes_may_differ, _CARRIED)
        pairs = zip(step.updates, initial, strict=True)
        last = [x if _is_stored_alike(x, old) else _stored_like(_real(x), old) for x, old in pairs]
        return last, [row.expand_dims(0) for row in step.rows]
    limit = None if count is None else Value.lift(count).reshape(()).astype(dtypes.INT64)

    def within_limit(steps: Value, wanted: Value | None) -> Value:
        below = None if limit is None else steps < limit
        if wanted is None:
            return Value.lift(True) if below is None else below
        return _truth(wanted) if below is None else _truth(wanted) & below

    # The body is recorded again until no more of the carried sizes turn out to change.
    axes: list[tuple[int, int]] = []
    while True:
        with draft() as discard, recording() as inner:
            number = _parameter(zero, ())
            parameters = _parameters(initial, axes)
            seen = [_stored_like(x, model) for x, model in zip(parameters, initial, strict=False)]
            step = body(number, seen)
            _check_alike(seen, step.updates, shapes_may_differ, _CARRIED)
            changes = enumerate(map(_changed_axes, seen, step.updates))
            changed = {(i, axis) for i, own in changes for axis in own}
            if changed <= {*axes}:
                break
            discard()
        axes = sorted({*axes, *changed})

    repeats = _unless_true(step.repeats)
    height = count if enters is None and repeats is None else None
    if isinstance(height, Value):
        height = found_size(height.maximum(0))
    with recording() as more:
        stacks = [_stack(row, number, height, inner) for row in step.rows]
        updates = [*map(_real, step.updates), *_sizes(step.updates, axes)]
        for stack in stacks:
            parameters += stack.parameters
            updates += stack.updates
        updates.append(number + 1)
        operands = [within_limit(updates[-1], repeats), *parameters, number, *updates]
    outer = _outer(operands, inner | more)
    node = Value.apply(LOOP, within_limit(zero, enters), *operands, *outer, results=len(updates))

    steps = _result(node, len(parameters), ())
    position, stacked = len(initial) + len(axes), []
    rows = found_size(steps) if height is None else height
    for stack, row in zip(stacks, step.rows, strict=True):
        (whole,) = _results(node, stack.parameters[:1], stack.axes, position)
        front = whole.slice((0,) * whole.ndim, (rows, *whole.dims[1:]))
        stacked.append(_stored_like(front, row))
        position += len(stack.parameters)
    return _results(node, initial, axes), stacked


def scan(
    body: Callable[[list[Value], list[Value]], Step],
    initial: Sequence[Value],
    xs: Sequence[Value],
    count: Dim | None = None,
    reverse: bool = False,
) -> tuple[list[Value], list[Value]]:
    """`loop` for a body that takes the carried values, and one row of each of `xs`."""
    if (count is None and not xs) or not all(x.dims for x in xs):
        raise Error("scan needs a length, or values with an axis to go along")
    height = xs[0].dims[0] if count is None else count
    if any(dims.differ(x.dims[0], height) for x in xs):
        raise Error(f"scan takes {height} steps, but has lengths {[x.dims[0] for x in xs]}")
    xs = [checked_size(x, 0, height, LENGTH_CHECK) for x in xs]

    def row(x: Value, number: Value) -> Value:
        if height == 0:
            return _stored_like(Value.lift(0, x.real_dtype).broadcast_to(x.dims[1:]), x)
        return x.squeeze(0) if height == 1 else x.gather(-1 - number if reverse else number)

    last, stacks = loop(
        lambda number, carried: body(carried, [row(x, number) for x in xs]), initial, count=height
    )
    return last, [stack.flip(0) if reverse else stack for stack in stacks]


class _Stack(NamedTuple):
    """A carried buffer that gets one row in each step, and then the sizes of it that change."""

    parameters: list[Value]
    updates: list[Value]
    axes: list[tuple[int, int]]


def _stack(row: Value, number: Value, height: Dim | None, inner: Container[Node]) -> _Stack:
    row = _real(row)
    unknown = [any(factor.source in inner for factor in dims.name_factors(dim)) for dim in row.dims]
    zero = Value.lift(0, row.dtype)
    if height is not None and not any(unknown):
        room = _parameter(zero.broadcast_to((height, *row.dims)), (height, *row.dims))
        return _Stack([room], [room.at[number].set(row) if height else room], [])
    shape = [0 if is_unknown else dim for is_unknown, dim in zip(unknown, row.dims, strict=True)]
    axes = [(0, axis) for axis, changes in enumerate([True, *unknown]) if changes]
    parameters = _parameters([zero.broadcast_to((0, *shape))], axes)
    old, capacity = parameters[0], parameters[0].dims[0]

    def checked(buffer: Value) -> Value:
        for axis, size in enumerate(row.dims, 1):
            buffer = checked_size(buffer, axis, size, ROW_CHECK)
        return buffer

    added = [(0, capacity + _FIRST_ROWS), *[(0, 0)] * row.ndim]
    (room,) = cond(
        number < parameters[1],
        lambda: [old],
        lambda: [checked(old).pad(added)],
        shapes_may_differ=True,
    )
    new = checked(room).at[number].set(row)
    return _Stack(parameters, [new, *_sizes([new], axes)], axes)


def _unless_true(predicate: Value | None) -> Value | None:
    is_true = predicate is not None and predicate.data is not None and predicate.data.all()
    return None if is_true else predicate


def _truth(predicate: Value) -> Value:
    if any(dims.differ(size, 1) for size in predicate.dims):
        raise Error(
            f"the predicate must have one element, but is {predicate.signature};"
            " reduce it with any() or all(), or choose elementwise with where()"
        )
    return _real(predicate).reshape(()).astype(dtypes.BOOL)


def _check_alike(
    olds: Sequence[Value], news: Sequence[Value], shapes_may_differ: bool, message: str
) -> None:
    if len(olds) != len(news):
        raise Error(message.format(f"{len(olds)} values", len(news)))
    for old, new in zip(olds, news, strict=True):
        sizes = zip(old.dims, new.dims, strict=False)
        if (old.real_dtype, old.ndim) != (new.real_dtype, new.ndim) or (
            not shapes_may_differ and any(_is_mismatch(a, b) for a, b in sizes)
        ):
            text = message.format(old.signature, new.signature)
            raise Error(f"{text}; they need one dtype and shape, unless a size is dynamic or 0")


def _is_mismatch(a: Dim, b: Dim) -> bool:
    """Two fixed sizes that differ are a mistake, unless one is that of an empty start."""
    return isinstance(a, int) and isinstance(b, int) and a != b and 0 not in (a, b)


def _changed_axes(old: Value, new: Value) -> list[int]:
    return [axis for axis in range(old.ndim) if old.dims[axis] != new.dims[axis]]


def _sizes(values: Sequence[Value], axes: Iterable[tuple[int, int]]) -> list[Value]:
    """A size that changes travels beside its value, as a number."""
    return [Value.lift(values[i].dims[axis]) for i, axis in axes]


def _shapes(
    models: Sequence[Value], axes: Sequence[tuple[int, int]], sizes: Sequence[Value]
) -> list[Shape]:
    found = dict(zip(axes, map(found_size, sizes), strict=True))
    return [
        tuple(found.get((i, axis), dim) for axis, dim in enumerate(model.dims))
        for i, model in enumerate(models)
    ]


def _parameter(initial: Value, shape: Shape) -> Value:
    return Value.apply(PARAMETER, _real(initial), shape=shape)


def _parameters(initial: Sequence[Value], axes: Sequence[tuple[int, int]]) -> list[Value]:
    sizes = [_parameter(size, ()) for size in _sizes(initial, axes)]
    return [*map(_parameter, initial, _shapes(initial, axes, sizes)), *sizes]


def _result(node: Value, index: int, shape: Shape) -> Value:
    return Value.apply(RESULT, node, index=index, shape=shape)


def _results(
    node: Value, models: Sequence[Value], axes: Sequence[tuple[int, int]], first: int = 0
) -> list[Value]:
    sizes = [_result(node, first + len(models) + i, ()) for i in range(len(axes))]
    shapes = _shapes(models, axes, sizes)
    return [_stored_like(_result(node, first + i, shapes[i]), x) for i, x in enumerate(models)]


def _real(x: Value) -> Value:
    """Quantized numbers cross a branch or a step as floats, which hold them exactly."""
    return x.dequantize() if x.quant else x


def _is_stored_alike(a: Value, b: Value) -> bool:
    return (a.dtype, a.quant) == (b.dtype, b.quant)


def _stored_like(x: Value, model: Value) -> Value:
    return x.quantize(model.quant, model.dtype) if model.quant else x


def _outer(roots: Sequence[Value], inner: Container[Node]) -> list[Value]:
    """The values from outside that these use. They run once, before the branch or the loop."""
    used = in_order([], list(roots), lambda value: needs(value, {}) if value in inner else ())
    return [x for x in used if x not in inner and x.owner is not None and x.op is not INPUT]
