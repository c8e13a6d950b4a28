"""The nodes of branches, loops and sizes found at run time.

They are ordinary nodes, so files, rewrites and tools need nothing special for them. A `cond` or a
`loop` takes the results of its branches or its body as operands, which run only when it asks for
them. Its last operands are the values from outside that those use. Each `result` picks one of its
results. A `parameter` is a value that a loop carries, as the body sees it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Generic, NamedTuple, NoReturn, TypeVar

from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Shape, Symbolic
from xgraph.ir.node import MAX_ELEMENTS, Node, Op, Typed
from xgraph.ops.method import method

if TYPE_CHECKING:
    from xgraph.value import Value

N = TypeVar("N", bound=Node)

#: Each found size that a block uses multiplies its programs, so it should use no more than this.
MOST_FOUND_SIZES = 3
_totals: weakref.WeakValueDictionary[str, Symbolic] = weakref.WeakValueDictionary()


class Branches(NamedTuple, Generic[N]):
    predicate: N
    if_true: tuple[N, ...]
    if_false: tuple[N, ...]
    outer: tuple[N, ...]

    @classmethod
    def of(cls, operands: tuple[N, ...], results: int) -> Branches[N]:
        predicate, rest = operands[0], operands[1:]
        return cls(predicate, rest[:results], rest[results : 2 * results], rest[2 * results :])


class Loop(NamedTuple, Generic[N]):
    #: Whether the body runs at all, and whether it runs once more.
    enters: N
    repeats: N
    parameters: tuple[N, ...]
    updates: tuple[N, ...]
    outer: tuple[N, ...]

    @classmethod
    def of(cls, operands: tuple[N, ...], results: int) -> Loop[N]:
        return cls(operands[0], *Branches.of(operands[1:], results))


def _check_predicate(predicate: Node) -> None:
    if predicate.dtype != dtypes.BOOL or predicate.dims:
        raise Error(f"the predicate must be one bool, not {predicate.signature}")


def _check_pairs(firsts: tuple[Node, ...], seconds: tuple[Node, ...], results: int) -> None:
    if not 0 < results == len(seconds):
        raise Error(f"there are too few operands for {results} results")
    for first, second in zip(firsts, seconds, strict=True):
        if (first.dtype, first.ndim) != (second.dtype, second.ndim) or first.quant or second.quant:
            raise Error(f"{first.signature} and {second.signature} cannot be one result")


def _cond_rule(predicate: Node, *operands: Node, results: int) -> Typed:
    _check_predicate(predicate)
    _check_pairs(*Branches.of((predicate, *operands), results)[1:3], results)
    return (), dtypes.BOOL


def _loop_rule(enters: Node, repeats: Node, *operands: Node, results: int) -> Typed:
    loop = Loop.of((enters, repeats, *operands), results)
    _check_predicate(enters)
    _check_predicate(repeats)
    _check_pairs(loop.parameters, loop.updates, results)
    if len({x for x in loop.parameters if x.op is PARAMETER}) != results:
        raise Error("each result needs a parameter of its own")
    return (), dtypes.BOOL


def _parameter_rule(initial: Node, *, shape: Shape) -> Typed:
    if len(shape) != initial.ndim or initial.quant:
        raise Error(f"a parameter of shape {shape} cannot start as {initial.signature}")
    return shape, initial.dtype


def _result_rule(control: Node, *, index: int, shape: Shape) -> Typed:
    if control.op not in (COND, LOOP) or not 0 <= index < control.attrs["results"]:
        raise Error(f"the operand has no result {index}")
    example = control.inputs[1 + (control.op is LOOP) + index]
    if len(shape) != example.ndim:
        raise Error(f"the result has rank {example.ndim}, not {len(shape)}")
    return shape, example.dtype


def _size_rule(count: Node, *, name: Shape) -> Typed:
    """From here on the dynamic size `name[0]` is the count."""
    if count.dtype != dtypes.INT64 or count.dims or count.quant:
        raise Error(f"a size must be one int64, not {count.signature}")
    if len(name) != 1 or not dims.name_of(name[0]):
        raise Error(f"a size needs one name, not {name}")
    return (), dtypes.INT64


def _refuse(*operands: object, **attributes: object) -> NoReturn:
    raise Error("this node has a result only in a run of its whole graph")


COND = Op("cond", _cond_rule, _refuse, "stores", is_opaque=True)
LOOP = Op("loop", _loop_rule, _refuse, "stores", is_opaque=True)
PARAMETER = Op("parameter", _parameter_rule, _refuse, "stores", is_opaque=True)
RESULT = Op("result", _result_rule, _refuse, "stores", is_opaque=True)
SIZE = Op("size", _size_rule, _refuse, "stores", is_opaque=True)
CONTROL_OPS = frozenset({COND, LOOP, PARAMETER, RESULT, SIZE})


def branches_of(cond: N) -> Branches[N]:
    return Branches.of(cond.inputs, cond.attrs["results"])  # type: ignore[arg-type]


def loop_of(loop: N) -> Loop[N]:
    return Loop.of(loop.inputs, loop.attrs["results"])  # type: ignore[arg-type]


def size_name(size: Node) -> str:
    return str(size.attrs["name"][0])


def sizes_used(node: Node, found: Mapping[str, N]) -> list[N]:
    """The `size` nodes that its attributes name. Those that `found` lacks were just made."""
    dynamic = [
        dim
        for span in node.attrs.values()
        if type(span) is tuple
        for dim in span
        if type(dim) is dims.Symbolic
    ]
    if not dynamic or node.op is SIZE:
        return []
    factors = dims.name_factors(*dynamic)
    sizes = (found.get(factor.args[0], factor.source) for factor in factors)
    known = [size for size in sizes if size is not None]
    return sorted(known, key=lambda size: (len(size_name(size)), size_name(size)))


def needs(node: N, found: Mapping[str, N]) -> tuple[N, ...]:
    """Its operands, and the nodes that find the sizes that it uses."""
    return *node.inputs, *sizes_used(node, found)  # type: ignore[arg-type]


def eager_needs(node: N, found: Mapping[str, N]) -> tuple[N, ...]:
    """Those of its `needs` that run before it starts. A predicate comes first."""
    if node.op is COND:
        return node.inputs[0], *branches_of(node).outer  # type: ignore[arg-type]
    if node.op is LOOP:
        loop = loop_of(node)
        return loop.enters, *(x.inputs[0] for x in loop.parameters), *loop.outer  # type: ignore[arg-type]
    return needs(node, found)


def varying(loop: Loop[N], body: Iterable[N], found: Mapping[str, N]) -> set[N]:
    """The nodes that each step computes anew. The body's must be in order."""
    changing = set(loop.parameters)
    for node in body:
        is_drawn = node.op.is_opaque and not node.inputs
        if is_drawn or not changing.isdisjoint(needs(node, found)):
            changing.add(node)
    return changing


def free_parameters(values: Iterable[N], found: Mapping[str, N]) -> dict[N, frozenset[N]]:
    """For each value, the parameters that it changes with. The values must be in order."""
    free: dict[N, frozenset[N]] = {}
    for value in values:
        inherited = frozenset().union(*(free[x] for x in needs(value, found)))
        if value.op is LOOP:
            own = {*loop_of(value).parameters}
            if any(own & free[x] for x in eager_needs(value, found)):
                raise Error("a loop needs one of its own parameters before its first step")
            inherited -= own
        free[value] = inherited | {value} if value.op is PARAMETER else inherited
    return free


def check_found(size: int) -> int:
    if not 0 <= size <= MAX_ELEMENTS:
        raise Error(f"a size that was computed during the run is {size}, out of range 0 to 2^40")
    return size


def whole_number(x: Value) -> Value:
    if x.real_dtype.kind not in "iu" or x.element_count != 1:
        raise Error(f"a size must be one integer, not {x.signature}")
    return x.reshape(()).astype(dtypes.INT64)


def found_size(count: Value) -> Dim:
    """`as_size`, as the package itself holds sizes."""
    number = whole_number(count)
    if count.data is not None:
        return check_found(int(count.data.item()))
    return dims.found(lambda size: number.apply(SIZE, number, name=(size,)))


def found_count(x: Value) -> Dim:
    """`found_size` for a number that may be so large that it means "all of them"."""
    return found_size(whole_number(x).minimum(MAX_ELEMENTS))


def found_offset(x: Value) -> Dim:
    """`found_count` for a number that may be negative."""
    number = whole_number(x)
    if x.data is not None:
        return int(x.data.item())
    return found_count(number.maximum(0)) - found_size(-number.maximum(-MAX_ELEMENTS).minimum(0))


def with_simple_size(x: Value, axis: int) -> Value:
    """x, with one found size for a sum of many, as when a detector joins its classes."""
    total = x.dims[axis]
    if type(total) is int or (
        sum(factor.source is not None for factor in dims.name_factors(total)) <= MOST_FOUND_SIZES
    ):
        return x
    size = _totals.get(str(total)) or _totals.setdefault(str(total), found_size(x.lift(total)))  # type: ignore[arg-type]
    return x.reshape(*x.dims[:axis], size, *x.dims[axis + 1 :])


def computed_range(start: Value, stop: Value, step: Value) -> Value:
    """`arange` for scalars of one dtype, whose count is found at run time."""
    if start.dtype in dtypes.FLOATS:
        count = ((stop - start) / step).ceil().astype(dtypes.INT64)
    else:
        count = -((start - stop) // step)
    return start.new_range(0, found_size(count.maximum(0)), 1).astype(start.dtype) * step + start


def as_offset(given: object) -> Dim:
    """A dimension, or a value that may be negative."""
    return found_offset(given) if isinstance(given, Node) else dims.as_dim(given)  # type: ignore[arg-type]


class ControlOps:
    __slots__ = ()

    @method
    def as_size(x: Value) -> Dim:
        """One integer as a dynamic size, found when the run gets there. It must not be negative.

        Shapes, slices and `arange` call this themselves when they are given a value.
        """
        return found_size(x)
