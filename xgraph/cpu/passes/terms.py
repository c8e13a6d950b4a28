"""Lets sums compute simple terms themselves, which saves storing those."""

from __future__ import annotations

from collections import Counter

from xgraph.compiler.lower.formula import Instruction
from xgraph.compiler.lower.primitives import Map, Primitive, Reduce, Scatter
from xgraph.compiler.lower.view import Buffer
from xgraph.cpu.primitives import SumOfTerms
from xgraph.ir.dtypes import BOOL, FLOAT32, INT32, DType

_X, _Y = (Instruction("load", FLOAT32, (), i) for i in range(2))
_DIFFERENCE = _X, _Y, Instruction("subtract", FLOAT32, (0, 1))
_BOOL = Instruction("load", INT32, (), 0)
_NOT = _BOOL, Instruction("constant", INT32, (), 1), Instruction("bitwise_xor", INT32, (0, 1))
#: By the operands' dtype and a formula on them, the native reduction that sums its results.
_KINDS: dict[tuple[DType, tuple[Instruction, ...]], str] = {
    (FLOAT32, _DIFFERENCE): "sum",
    (FLOAT32, (_X, Instruction("multiply", FLOAT32, (0, 0)))): "sum_squares",
    (FLOAT32, (*_DIFFERENCE, Instruction("multiply", FLOAT32, (2, 2)))): "sum_squares",
    (BOOL, (_BOOL, Instruction("cast", FLOAT32, (0,)))): "count_true",
    (BOOL, (*_NOT, Instruction("cast", FLOAT32, (2,)))): "count_false",
}


def absorb_terms(primitives: list[Primitive]) -> list[Primitive]:
    maps: dict[Buffer, Map] = {}
    absorbed: dict[Primitive, tuple[Map, SumOfTerms]] = {}
    for primitive in primitives:
        if type(primitive) is Map:
            maps[primitive.output.buffer] = primitive
        elif type(primitive) is Scatter:
            # Terms may need the elements that it overwrites.
            maps.clear()
        elif type(primitive) is Reduce and primitive.kind == "sum":
            terms = maps.get(primitive.x.buffer)
            if terms and (merged := _merged(terms, primitive)):
                absorbed[primitive] = terms, merged
    if not absorbed:
        return primitives
    readers = Counter(view.buffer for primitive in primitives for view in primitive.reads())
    kept = {primitive: primitive for primitive in primitives}
    for reduce, (terms, merged) in absorbed.items():
        if readers[terms.output.buffer] == 1:
            del kept[terms]
            kept[reduce] = merged
    return list(kept.values())


def _merged(terms: Map, reduce: Reduce) -> SumOfTerms | None:
    written, read, (instructions, operands) = terms.output, reduce.x, terms.formula
    kind = _KINDS.get((operands[0].dtype, instructions)) if operands else None
    if kind is None or written.buffer.kind != "temporary" or written.dtype != FLOAT32:
        return None
    if not all(view.is_dense and 4 * view.size == view.buffer.size for view in (written, read)):
        return None
    x, *centers = (view.reshape(read.shape) for view in operands)
    if kind == "sum_squares" and centers and centers[0] and centers[0].is_dense:
        x, centers = centers[0], [x]
    if x is None or not x.is_dense or (x.dtype == BOOL and x.shape[2] > 1):
        return None
    center = None
    for view in centers:
        if view is None or view.strides[1] or not view.has_dense_rows:
            return None
        center = view.slice(1, 0, 1)
    if any(view.dtype != x.dtype for view in operands):
        return None
    nodes = terms.nodes + reduce.nodes
    return SumOfTerms(reduce.output, x, "sum", reduce.divisor, kind, center, nodes=nodes)
