"""Gathers rows of a quantized table from the panels of a product that has the same weights.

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
        _weights(product.weights): product
        for product in primitives
        if isinstance(product, CpuProduct) and product.algorithm == "blocks" and not product.picks
    }
    products.pop(None, None)
    result: list[Primitive] = []
    for primitive in primitives:
        product = None
        if products and isinstance(primitive, Gather) and _takes_rows(primitive):
            product = products.get(_table(primitive.x, primitive.limit, primitive.stride))
        result += [primitive] if product is None else _gathers(target, primitive, product)  # type: ignore[arg-type]
    return result


def _takes_rows(gather: Gather) -> bool:
    x = gather.x
    return bool(x.shape) and not any((*x.strides[:-1], gather.indices.strides[-1]))


def _table(view: View, rows: object, stride: object) -> tuple[object, ...] | None:
    """Equal for views of the same constant rows of bytes."""
    data = view.buffer.data
    if data is None or view.dtype not in (INT8, UINT8):
        return None
    return data.ctypes.data, view.offset, rows, stride, view.shape[-1], view.strides[-1]


def _weights(view: View) -> tuple[object, ...] | None:
    if (packed := blocks.whole_pairs(view)) is not None:
        view = View.constant(packed.pairs)
    return _table(view, view.shape[0], view.strides[0])


def _gathers(target: Target, gather: Gather, product: CpuProduct) -> list[Primitive]:
    panel, _, (panels, *_) = blocks.packed(target, product)
    *lead, length = gather.output.shape
    count, panel_words = panels.shape[1], panels[0].size // 4

    def first_words() -> list[np.ndarray]:
        rows = np.arange(int(gather.limit))
        return [rows // panel * panel_words + rows % panel]

    (firsts,) = target.weights.derived(product.weights, ("first words", panel), first_words)
    starts = View.temporary(firsts.dtype, (*lead, 1))
    words = View.temporary(INT32, (*lead, count, length // 4 // count))
    table = View.constant(firsts).restrided(starts.shape, (0,) * len(starts.shape))
    strides = *[0] * len(lead), panel_words // count, panel
    rows = View(View.constant(panels).buffer, INT32, 0, words.shape, strides)
    by_word = View.dense(starts.buffer, starts.dtype, (*lead, 1, 1)).broadcast(words.shape)
    unsigned = View.dense(words.buffer, UINT8, gather.output.shape)
    stored = packing.combined(unsigned, "bitwise_xor", blocks.flipped_bits(product.weights))
    nodes, limit = gather.nodes, int(firsts[-1]) + 1
    return [
        Gather(starts, table, gather.indices.slice(-1, 0, 1), 1, gather.limit, nodes=nodes),
        Gather(words, rows, by_word, 1, limit, nodes=nodes),
        Map(gather.output, stored, nodes=nodes),
    ]
