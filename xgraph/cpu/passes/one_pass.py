"""Tasks with several outputs, which save a pass over the parts of a concatenation."""

from __future__ import annotations

from xgraph import _native
from xgraph.compiler.lower.primitives import Map, Primitive
from xgraph.compiler.lower.view import View, at_least_rank
from xgraph.compiler.records import RECORDS
from xgraph.cpu.kernels.packing import Work
from xgraph.cpu.machine import Isa
from xgraph.cpu.task import Task
from xgraph.ir.dtypes import FLOAT32

_CYCLES_PER_ROTATED_VECTOR = 14
#: Parts with fewer bytes in a pixel are copied faster one after the other.
_FEWEST_BYTES = 64


def join_copies(stages: list[Task]) -> list[Task]:
    """Siblings that only copy become one copy, whose operands are each part's two."""
    for stage in stages:
        parts = stage, *stage.siblings
        if 2 < 2 * len(parts) <= _native.MAX_OPERANDS and all(map(_is_wide_copy, parts)):
            stage.operands = [view for part in parts for view in part.operands]
            stage.siblings, stage.channel_unit = (), 0
    return stages


def _is_wide_copy(task: Task) -> bool:
    pixel_bytes = task.shape[-1] * task.output.dtype.itemsize
    return task.kernel == "copy" and task.input.has_dense_rows and pixel_bytes >= _FEWEST_BYTES


def join_rotations(isa: Isa, primitives: list[Primitive]) -> Work:
    """`a * cos - b * sin` and then `a * sin + b * cos`, as in rotary embedding, become one task."""
    work: Work = []
    for primitive in primitives:
        if work and (task := _rotation(isa, work[-1], primitive)):
            work[-1] = task
        else:
            work.append(primitive)
    return work


def _rotation(isa: Isa, first: Primitive | Task, second: Primitive) -> Task | None:
    if not (isinstance(first, Map) and isinstance(second, Map)):
        return None
    difference, total = _two_products(first, "subtract"), _two_products(second, "add")
    if difference is None or total is None:
        return None
    (a, cos), (b, sin) = difference
    pairs = set(map(frozenset, total))
    if frozenset((a, sin)) not in pairs:
        b, sin = sin, b
    if pairs != {frozenset((a, sin)), frozenset((b, cos))}:
        return None
    views = [at_least_rank(view, 3) for view in (first.output, a, b, cos, sin, second.output)]
    return Task(
        "map",
        views[0].shape,
        [*views],
        RECORDS["Instruction"](op=isa.ops["rotate"], result=0, a=1, b=2, c=3, d=4, whole=5),
        first.output.size * _CYCLES_PER_ROTATED_VECTOR / isa.lanes,
        isa.lanes,
        feeds=False,
        label="rotate",
        primitives=[first, second],
    )


def _two_products(primitive: Map, op: str) -> list[list[View]] | None:
    """The factors, if the formula is `op` of two products of float32 operands."""
    steps, operands = primitive.formula
    products = [steps[arg] for arg in steps[-1].args]
    if steps[-1].op != op or any(product.op != "multiply" for product in products):
        return None
    if any(steps[arg].op != "load" for product in products for arg in product.args):
        return None
    if any(view.dtype != FLOAT32 for view in (primitive.output, *operands)):
        return None
    return [[operands[steps[arg].value] for arg in product.args] for product in products]
