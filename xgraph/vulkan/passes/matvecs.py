"""Gathers the products of one row with 4-bit weights into few dispatches.

Products that read one row share a dispatch. It also takes over the rounding and the norm that made
the row, and the maps that combine the products' columns, such as a gate or a rotation.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xgraph.compiler.lower.formula import PLAIN, Formula, Instruction, copy_of
from xgraph.compiler.lower.primitives import Map, MatMul, Normalize, Primitive, RoundBlocks
from xgraph.compiler.lower.view import Buffer, View
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32, INT4
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.dispatch import PUSH_WORDS
from xgraph.vulkan.kernels.matvec import BLOCK, Columns, Job, MatVec, has_room
from xgraph.vulkan.kernels.weights import scale_packing
from xgraph.vulkan.passes.flow import Flow

#: One pointer is left for the table of sizes.
_MOST_POINTERS = PUSH_WORDS // 2 - 1
#: With a smaller one, a norm must first look for tiny rows.
_LEAST_EPSILON = 2.0**-100


class _Found(NamedTuple):
    job: Job
    #: The primitives that it replaces, in their order.
    members: list[Primitive]


def fuse_matvecs(steps: Sequence[Primitive], info: DeviceInfo) -> list[Primitive]:
    flow = Flow(steps)
    by_row: dict[RoundBlocks, list[MatMul]] = collections.defaultdict(list)
    for step in steps:
        if isinstance(step, MatMul) and (rounding := _rounding_before(flow, step, info)):
            by_row[rounding].append(step)
    for rounding, products in by_row.items():
        norm = _norm_before(flow, rounding)
        before: list[Primitive] = [norm, rounding] if norm else [rounding]
        batch: list[_Found] = []
        for found in _jobs(flow, products, before):
            if batch and not _fit_together(flow, [*batch, found], before):
                _replace(flow, batch, norm, rounding)
                batch = []
            batch.append(found)
        if batch:
            _replace(flow, batch, norm, rounding)
        for step in reversed(before):
            flow.drop_if_unread(step)
    return flow.steps()


def _rounding_before(flow: Flow, product: MatMul, info: DeviceInfo) -> RoundBlocks | None:
    """What rounds the product's row, if matvec.glsl can compute both."""
    weights, quant, rounding = product.weights, product.weight_quant, flow.maker(product.x)
    if not (isinstance(rounding, RoundBlocks) and weights.dtype == INT4 and quant and quant.block):
        return None
    if not weights.is_constant or len(weights.shape) != 2 or quant.stored_parameters[1].any():
        return None
    columns, terms = weights.fixed_shape
    is_one_row = product.output.shape == (1, columns) and rounding.x.shape == (
        terms // BLOCK,
        BLOCK,
    )
    suits = quant.block % BLOCK == 0 and columns % 4 == 0 and has_room(info, terms)
    return rounding if is_one_row and suits and rounding.x.is_dense else None


def _norm_before(flow: Flow, rounding: RoundBlocks) -> Normalize | None:
    norm = flow.maker(rounding.x)
    if not isinstance(norm, Normalize) or norm.kind != "rms_norm" or norm.bias:
        return None
    return norm if norm.x.shape[-1] == rounding.x.size and norm.eps >= _LEAST_EPSILON else None


def _jobs(flow: Flow, products: list[MatMul], before: list[Primitive]) -> list[_Found]:
    """Each product is in one, with the maps that read it if that can be."""
    found: list[_Found] = []
    for product in products:
        if not any(product in other.members for other in found):
            choices = _with_readers(flow, product, products), _job_of([product], [])
            fitting = (c for c in choices if c and _fit_together(flow, [c], before))
            found += filter(None, [next(fitting, None)])
    return found


def _with_readers(flow: Flow, first: MatMul, siblings: list[MatMul]) -> _Found | None:
    """The product, all that read its bare sums, and the siblings whose bare sums those read."""
    bare = {
        p.output.buffer: p
        for p in siblings
        if p.epilogue == PLAIN and flow.maker(p.output) is p and p.output.dtype == FLOAT32
    }
    members: list[Primitive] = [first]
    for member in members:
        linked = [bare[view.buffer] for view in member.reads() if view.buffer in bare]
        readers = flow.readers[member.output.buffer] if member in bare.values() else []
        members += [step for step in dict.fromkeys([*linked, *readers]) if step not in members]
    members = flow.in_order(members)
    products = [step for step in siblings if step in members]
    maps = [step for step in members if isinstance(step, Map)]
    if len(members) == 1 or len(members) > len(products) + len(maps):
        return None
    found = _job_of(products, maps, [p for p in products if p in bare.values()])
    return found and found._replace(members=members)


def _job_of(products: list[MatMul], maps: list[Map], bare: Iterable[MatMul] = ()) -> _Found | None:
    """The sums of the `bare` products are read by the others or the maps, and are never stored."""
    sums, maps = {product.output.buffer: product for product in bare}, list(maps)
    for product in products:
        if product not in sums.values():
            view = View.temporary(FLOAT32, product.output.shape)
            sums[view.buffer] = product
            maps.append(Map(product.output, _reading(product.epilogue, view)))
    operands = [view for step in maps for view in step.reads()]
    views = list(dict.fromkeys(view for view in operands if view.buffer in sums))
    written = {step.output.buffer for step in maps}
    if (
        len(views) > 2
        or any(step.output.shape != views[0].shape for step in maps)
        or not all(map(_comes_in_fours, views))
        or sum(view.size for view in views) != sum(product.output.size for product in products)
        or any(view.buffer in written for view in operands)
    ):
        return None
    job = Job(tuple(Columns(sums[view.buffer], view) for view in views), tuple(maps))
    return _Found(job, list(products))


def _reading(epilogue: Formula, sums: View) -> Formula:
    """The epilogue as a formula that loads the sums."""
    load: Instruction = copy_of(sums).instructions[0]._replace(value=len(epilogue.operands))
    instructions = (load if i.op == "result" else i for i in epilogue.instructions)
    return Formula(tuple(instructions), (*epilogue.operands, sums))


def _comes_in_fours(view: View) -> bool:
    if not dims.is_static((view.offset, *view.shape, *view.strides)) or view.strides[-1:] != (1,):
        return False
    steps = [step for size, step in zip(view.shape, view.strides[:-1], strict=False) if size > 1]
    return all(step % 4 == 0 for step in (view.offset, view.shape[-1], *steps))


def _fit_together(flow: Flow, batch: list[_Found], before: list[Primitive]) -> bool:
    products = {columns.product for found in batch for columns in found.job.columns}
    quants = [product.weight_quant for product in products if product.weight_quant]
    written = {step.output.buffer for found in batch for step in found.job.maps}
    read: set[Buffer] = {view.buffer for found in batch for view in found.job.reads()}
    # Each product also has its scales.
    pointers = len(written | read) + len(products) + len(before[0].reads())
    return (
        pointers <= _MOST_POINTERS
        and len({(quant.block, scale_packing(quant).dtype) for quant in quants}) == 1
        and written.isdisjoint(read)
        and flow.can_merge([step for found in batch for step in found.members], before)
    )


def _replace(
    flow: Flow, batch: list[_Found], norm: Normalize | None, rounding: RoundBlocks
) -> None:
    members = flow.in_order(step for found in batch for step in found.members)
    x = (norm or rounding).x.restrided((rounding.x.size,), (1,))
    nodes = [node for step in filter(None, [norm, rounding, *members]) for node in step.nodes]
    jobs = tuple(found.job for found in batch)
    flow.merge(members, MatVec(jobs[-1].maps[-1].output, x, norm, jobs, nodes=tuple(nodes)))
