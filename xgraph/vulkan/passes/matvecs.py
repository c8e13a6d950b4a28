"""Gathers the products of a few rows with narrow weights into few dispatches.

Products that read the same rows share a dispatch. It also takes over the rounding and the norm that
made those, and the maps that combine the products' columns, such as a gate or a rotation.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xgraph.compiler.lower.formula import PLAIN, Formula, Instruction, copy_of
from xgraph.compiler.lower.primitives import Map, MatMul, Normalize, Primitive, RoundBlocks
from xgraph.compiler.lower.view import Buffer, View, coalesce
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.dispatch import PUSH_WORDS, Target
from xgraph.vulkan.kernels.matvec import MOST_ROWS, MOST_TERMS, Columns, Job, MatVec, Rows, span_of
from xgraph.vulkan.kernels.weights import zero_packing
from xgraph.vulkan.passes.dataflow import Dataflow

#: One pointer is left for the table of sizes.
_MOST_POINTERS = PUSH_WORDS // 2 - 1
#: A multiple of every span.
_LEAST_BLOCK = 32
#: With a smaller one, a norm must first look for tiny rows.
_LEAST_EPSILON = 2.0**-100


class _Found(NamedTuple):
    job: Job
    #: The primitives that it replaces, in their order.
    members: list[Primitive]


class _Source(NamedTuple):
    rows: Rows
    #: The primitives that made the rows, which the dispatch repeats.
    before: tuple[Primitive, ...] = ()


def fuse_matvecs(steps: Sequence[Primitive], target: Target) -> list[Primitive]:
    flow = Dataflow(steps)
    by_source: dict[_Source, list[MatMul]] = collections.defaultdict(list)
    for step in steps:
        if isinstance(step, MatMul) and _has_narrow_weights(step):
            rows = _rows_of(step)
            if (step.picks and step.output.shape[-2] == 1) or rows.total <= _most_rows(
                target, step
            ):
                by_source[_source(flow, rows, step, target.info)].append(step)
    for source, products in by_source.items():
        batch: list[_Found] = []
        for found in _jobs(flow, products, source):
            if batch and not _fit_together(flow, [*batch, found], source):
                _replace(flow, batch, source)
                batch = []
            batch.append(found)
        if batch:
            _replace(flow, batch, source)
    for step in flow.in_order({step for source in by_source for step in source.before})[::-1]:
        flow.drop_if_unread(step)
    return flow.steps()


def _has_narrow_weights(product: MatMul) -> bool:
    """Whether matvec.glsl can read them."""
    weights, quant = product.weights, product.weight_quant
    matrices = weights.without_repeats(len(weights.shape) - 2)
    if product.integer or not matrices.is_constant or weights.dtype.itemsize > 2:
        return False
    *batch, columns, terms = matrices.fixed_shape
    return (
        (product.picks is not None or math.prod(batch) == 1)
        and columns % 4 == terms % _LEAST_BLOCK == 0 < terms <= MOST_TERMS
        and ((quant and quant.block) or 0) % span_of(weights.dtype) == 0
    )


def _most_rows(target: Target, product: MatMul) -> int:
    """Matrix units win sooner with half floats, if they may have those in a layout of their own."""
    has_rival = target.half and not target.decodes and target.has_fragments("float16")
    return MOST_ROWS // 2 if has_rival and not product.weight_quant else MOST_ROWS


def _rows_of(product: MatMul) -> Rows:
    """In the same form for all products that read them."""
    x, picks = product.x, product.picks
    picks = picks and coalesce([picks.broadcast((*x.shape[:-1], 1))], keep_last=1)[0]
    return Rows(coalesce([x], keep_last=1)[0], picks)


def _source(flow: Dataflow, rows: Rows, product: MatMul, info: DeviceInfo) -> _Source:
    """Goes back through a rounding and a norm, as far as a workgroup has room for those."""
    source, terms = _Source(rows), rows.x.shape[-1]

    def maker() -> Primitive | None:
        return flow.maker(source.rows.x.without_repeats(len(rows.x.shape) - 1))

    def before(step: RoundBlocks | Normalize, changed: Rows) -> _Source:
        x = step.x.restrided(rows.x.shape, rows.x.strides)
        # Bytes multiply so much faster than floats that they repay reading the weights again.
        needed = 1 if changed.block else changed.wanted_together
        fits = step.x.is_dense and changed.most_together(info) >= needed
        return _Source(changed._replace(x=x), (step, *source.before)) if fits else source

    if isinstance(rounding := maker(), RoundBlocks) and product.weight_quant:
        block = int(rounding.x.shape[1])
        if block % _LEAST_BLOCK == terms % block == 0:
            source = before(rounding, rows._replace(block=block))
    norm = maker()
    if not isinstance(norm, Normalize) or norm.kind != "rms_norm" or norm.bias:
        return source
    suits = norm.x.shape[-1] == terms and norm.eps >= _LEAST_EPSILON
    return before(norm, source.rows._replace(norm=norm)) if suits else source


def _jobs(flow: Dataflow, products: list[MatMul], source: _Source) -> list[_Found]:
    """Each product is in one, with the maps that read it if that can be."""
    found: list[_Found] = []
    for product in products:
        if not any(product in other.members for other in found):
            choices = _with_readers(flow, product, products), _job_of([product], [])
            fitting = (c for c in choices if c and _fit_together(flow, [c], source))
            found += filter(None, [next(fitting, None)])
    return found


def _with_readers(flow: Dataflow, first: MatMul, siblings: list[MatMul]) -> _Found | None:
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
        or any(view.buffer in written for view in operands)
    ):
        return None
    row_axes = _row_axes(views[0], sums[views[0].buffer])
    order = [*row_axes, *(axis for axis in range(len(views[0].shape)) if axis not in row_axes)]

    def rows_first(view: View) -> View:
        return view.transpose(order)

    job = Job(
        tuple(Columns(sums[view.buffer], rows_first(view)) for view in views),
        tuple(Map(rows_first(step.output), step.formula.with_views(rows_first)) for step in maps),
        len(row_axes),
    )
    is_regular = all(_comes_in_fours(columns, job.row_axes) for columns in job.columns)
    if is_regular and 4 * job.fours * len(views) == sum(p.output.shape[-1] for p in products):
        return _Found(job, list(products))
    return None


def _row_axes(sums: View, product: MatMul) -> list[int]:
    """The axes of a view of the product's sums that lead from one row to another."""
    columns = int(product.output.shape[-1])
    pairs = enumerate(zip(sums.shape, sums.strides, strict=True))
    return [i for i, (size, step) in pairs if size != 1 and not dims.is_below(step, columns)]


def _reading(epilogue: Formula, sums: View) -> Formula:
    """The epilogue as a formula that loads the sums."""
    load: Instruction = copy_of(sums).instructions[0]._replace(value=len(epilogue.operands))
    instructions = (load if i.op == "result" else i for i in epilogue.instructions)
    return Formula(tuple(instructions), (*epilogue.operands, sums))


def _comes_in_fours(columns: Columns, row_axes: int) -> bool:
    """Whether the view has all the rows in order, and the same aligned fours of each."""
    view, (*lead, width) = columns.view, columns.product.output.shape
    rows = view.restrided((*view.shape[:row_axes], width), (*view.strides[:row_axes], 1))
    shape, strides = view.shape[row_axes:], view.strides[row_axes:]
    if not rows.is_dense or math.prod(rows.shape[:-1]) != math.prod(lead):
        return False
    if not dims.is_static((view.offset, *shape, *strides)) or strides[-1:] != (1,):
        return False
    steps = [step for size, step in zip(shape, strides[:-1], strict=False) if size > 1]
    return all(step % 4 == 0 for step in (view.offset, shape[-1], *steps))


def _storage(product: MatMul) -> tuple[object, ...]:
    """What the products of one dispatch must agree in."""
    form = product.weights.dtype, product.picks and product.weights.shape[0]
    if (quant := product.weight_quant) is None:
        return form
    zeros = zero_packing(product)
    return *form, quant.block, quant.has_half_scales, zeros if isinstance(zeros, int) else None


def _fit_together(flow: Dataflow, batch: list[_Found], source: _Source) -> bool:
    products = {columns.product for found in batch for columns in found.job.columns}
    quants = [product.weight_quant for product in products if product.weight_quant]
    tables = sum(1 + bool(quant.stored_parameters[1].ndim) for quant in quants)
    written = {step.output.buffer for found in batch for step in found.job.maps}
    read: set[Buffer] = {view.buffer for found in batch for view in found.job.reads()}
    # Picks also need the status word.
    pointers = len(written | read) + tables + len(source.rows.reads()) + bool(source.rows.picks)
    return (
        pointers <= _MOST_POINTERS
        and len(set(map(_storage, products))) == 1
        and written.isdisjoint(read)
        and flow.can_merge([step for found in batch for step in found.members], source.before)
    )


def _replace(flow: Dataflow, batch: list[_Found], source: _Source) -> None:
    members = flow.in_order(step for found in batch for step in found.members)
    nodes = tuple(node for step in (*source.before, *members) for node in step.nodes)
    jobs = tuple(found.job for found in batch)
    flow.merge(members, MatVec(jobs[-1].maps[-1].output, source.rows, jobs, nodes=nodes))
