"""Gathers rows of an int8 table from the panels of a product that has the same weights.

A language model's embeddings are often also its last layer, and are then resident only once.
"""

from __future__ import annotations

import numpy as np

from xgraph.compiler.lower.primitives import Gather, Map, Primitive
from xgraph.compiler.lower.view import View
from xgraph.cpu.kernels import blocks, packing
from xgraph.cpu.primitives import CpuProduct
from xgraph.cpu.target import Target
from xgraph.ir.dtypes import INT8, INT32, UINT8


def gather_from_panels(target: Target, primitives: list[Primitive]) -> list[Primitive]:
    products = {
        _table(product.weights, product.weights.shape[0], product.weights.strides[0]): product
        for product in primitives
        if isinstance(product, CpuProduct) and _has_only_terms(product)
    }
    products.pop(None, None)
    result: list[Primitive] = []
    for primitive in primitives:
        product = None
        if products and isinstance(primitive, Gather) and _takes_rows(primitive):
            product = products.get(_table(primitive.x, primitive.limit, primitive.stride))
        result += [primitive] if product is None else _gathers(target, primitive, product)  # type: ignore[arg-type]
    return result


def _has_only_terms(product: CpuProduct) -> bool:
    """Whether its panels hold neither scales nor zero points."""
    quant = product.weight_quant
    if product.algorithm != "blocks" or product.picks is not None or quant is None:
        return False
    return quant.block is None and not quant.stored_parameters[1].any()


def _takes_rows(gather: Gather) -> bool:
    x = gather.x
    return bool(x.shape) and not any((*x.strides[:-1], gather.indices.strides[-1]))


def _table(view: View, rows: object, stride: object) -> tuple[object, ...] | None:
    """Equal for views of the same constant rows of int8."""
    data = view.buffer.data
    if data is None or view.dtype != INT8:
        return None
    return data.ctypes.data, view.offset, rows, stride, view.shape[-1], view.strides[-1]


def _gathers(target: Target, gather: Gather, product: CpuProduct) -> list[Primitive]:
    panel, _, (panels, *_) = blocks.packed(target, product)
    *lead, length = gather.output.shape
    panel_words = panels[0].size // 4

    def first_words() -> list[np.ndarray]:
        rows = np.arange(int(gather.limit))
        return [rows // panel * panel_words + rows % panel]

    (firsts,) = target.weights.derived(product.weights, ("first words", panel), first_words)
    starts = View.temporary(firsts.dtype, (*lead, 1))
    words = View.temporary(INT32, (*lead, length // 4))
    table = View.constant(firsts).restrided(starts.shape, (0,) * len(starts.shape))
    rows = View(View.constant(panels).buffer, INT32, 0, words.shape, (*[0] * len(lead), panel))
    unsigned = View.dense(words.buffer, UINT8, gather.output.shape)
    nodes, limit = gather.nodes, int(firsts[-1]) + 1
    return [
        Gather(starts, table, gather.indices.slice(-1, 0, 1), 1, gather.limit, nodes=nodes),
        Gather(words, rows, starts.broadcast(words.shape), 1, limit, nodes=nodes),
        Map(gather.output, packing.shifted(unsigned, -128), nodes=nodes),
    ]
