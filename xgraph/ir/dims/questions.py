"""What the rules of ops ask of sizes. While a graph is compiled, each answer becomes a guard."""

from __future__ import annotations

import functools

from xgraph.errors import Error
from xgraph.ir.dims.expressions import (
    DECIDER,
    Dim,
    Shape,
    Symbolic,
    never_negative,
    only_factor,
    terms_of,
    text_of,
    whole_factor,
)


def less(a: Dim, b: Dim) -> bool:
    """For rules: true only if that is certain. Other cases are checked once sizes are known."""
    difference = a - b
    if not isinstance(difference, Symbolic):
        return difference < 0
    decider = DECIDER.get()
    return decider.is_negative(difference) if decider else never_negative(-difference - 1)


def differ(a: Dim, b: Dim) -> bool:
    """For rules, as `less` is."""
    if a == b or not isinstance(a - b, Symbolic):
        return a != b
    decider = DECIDER.get()
    return decider is not None and not decider.are_equal(a, b)


def stretches_to(dim: Dim, full: Dim) -> bool:
    """For rules: false only if it is certain that `dim` is neither `full` nor 1."""
    return dim == 1 or not differ(dim, full) or not differ(dim, 1)


def broadcast(*dims: Dim) -> Dim:
    """The size that NumPy's broadcasting gives these sizes."""
    fixed = {dim for dim in dims if isinstance(dim, int) and dim != 1}
    if min(fixed, default=0) < 0:
        raise Error(f"an input is too small, and leaves a size of {min(fixed)}")
    if len(fixed) > 1:
        raise Error(f"sizes {' and '.join(map(str, sorted(fixed)))} do not broadcast")
    if DECIDER.get():
        return functools.reduce(_decide_broadcast, dims)
    if fixed:
        return fixed.pop()
    options: set[Dim] = set()
    for dim in dims:
        factor = only_factor(dim)
        options.update(factor.args if factor and factor.function == "broadcast" else [dim])
    options -= {1} | {dim for dim in options if _is_capped_form(dim, options)}
    if len(options) < 2:
        return options.pop() if options else 1
    return whole_factor("broadcast", *sorted(options, key=text_of))


def not_one(dim: Dim) -> Dim:
    """The size itself. It is an error in the runs where that is 1."""
    if isinstance(dim, Symbolic) and not DECIDER.get():
        return whole_factor("not_one", dim)
    if dim == 1 or not differ(dim, 1):
        raise Error(
            "a size is 1, so the model would squeeze its axis away, but it was imported to keep"
            " that axis; fix the size at import, with xgraph.onnx.load(path, sizes=...)"
        )
    return dim


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(broadcast(*dims) for dims in zip(*padded, strict=True))


def _decide_broadcast(a: Dim, b: Dim) -> Dim:
    if a == 1 or b == 1:
        return b if a == 1 else a
    if not differ(a, b):
        return b if isinstance(b, int) else a
    if differ(a, 1) and differ(b, 1):
        raise Error(f"sizes {a} and {b} do not broadcast")
    return a if differ(a, 1) else b


def _is_capped_form(dim: Dim, others: set[Dim]) -> bool:
    """Whether `dim` is min(n, limit) for an n in `others`, as in `table[:n]`: n prevails."""
    factor = only_factor(dim)
    if not factor or factor.function != "min":
        # So does n in min(m + n, limit) - min(m, limit), as in `table[m : m + n]`.
        match sorted(terms_of(dim).items(), key=lambda term: term[1]):
            case [((start,), -1), ((end,), 1)] if start.function == end.function == "min":
                (limit, first), (same, last) = start.args, end.args
                return type(limit) is int and limit == same and last - first in others
        return False
    return any(
        a in others and isinstance(b, int) and b > 0 for a, b in (factor.args, factor.args[::-1])
    )
