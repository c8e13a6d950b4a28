"""Gives a convolution along one long row, such as a signal, many rows.

Threads share out rows, and a window holds only a few of them.
"""

from __future__ import annotations

import attrs

from xgraph.compiler.lower.primitives import Conv, Primitive
from xgraph.compiler.lower.view import View
from xgraph.cpu import costs
from xgraph.cpu.task import window_of
from xgraph.ir import dims
from xgraph.ir.dims import Dim


def fold_long_rows(primitives: list[Primitive], threads: int) -> list[Primitive]:
    folded: list[Primitive] = []
    for primitive in primitives:
        if not (isinstance(primitive, Conv) and _is_one_row(primitive)):
            folded.append(primitive)
        elif primitive.weights.shape[3] >= costs.FEWEST_UPRIGHT_CHANNELS:
            folded.append(_upright(primitive))
        elif primitive.weights.shape[2] > 1 and primitive.output.shape[0] < threads:
            folded += _parts(primitive)
        else:
            folded.append(primitive)
    return folded


def _is_one_row(conv: Conv) -> bool:
    height = conv.weights.shape[1]
    return conv.x.shape[1] == conv.output.shape[1] == height == 1 and not conv.padding[0]


def _upright(conv: Conv) -> Conv:
    """The same convolution along one column."""

    def turned(view: View) -> View:
        return view.transpose((0, 2, 1, 3))

    return attrs.evolve(
        conv,
        output=turned(conv.output),
        x=turned(conv.x),
        weights=turned(conv.weights),
        epilogue=conv.epilogue.with_views(turned),
        stride=conv.stride[::-1],
        dilation=conv.dilation[::-1],
        padding=conv.padding[::-1],
    )


def _parts(conv: Conv) -> list[Conv]:
    """The two ends, which may reach padding, and overlapping rows between them."""
    stride, left, width = conv.stride[1], conv.padding[1], conv.output.shape[2]
    # The input pixels that one output pixel spans.
    span = window_of(conv, conv.weights.shape[1:3]).width - (width - 1) * stride
    shortest = dims.ceil_divide(costs.FOLDED_OVERLAPS * span, stride)
    pixels = dims.round_up(shortest, costs.FOLDED_PIXELS)
    first = dims.ceil_divide(left, stride)
    rows = (dims.minimum((conv.x.shape[2] + left - span) // stride + 1, width) - first) // pixels
    if rows < costs.FEWEST_FOLDED_ROWS:
        return [conv]

    def part(start: Dim, rows: Dim, pixels: Dim, pads_end: bool) -> Conv:
        """The output from pixel `start` on, as `rows` rows of `pixels` each."""

        def folded(view: View, start: Dim, size: Dim, row_stride: Dim) -> View:
            view = view.slice(2, start, size)
            item, _, pixel, channel = view.strides
            shape = view.shape[0], rows, size, view.shape[3]
            return view.restrided(shape, (item, row_stride * pixel, pixel, channel))

        origin = start * stride - left
        begin, end = (
            dims.minimum(dims.maximum(edge, 0), conv.x.shape[2])
            for edge in (origin, origin + (pixels - 1) * stride + span)
        )
        return attrs.evolve(
            conv,
            output=folded(conv.output, start, pixels, pixels),
            x=folded(conv.x, begin, end - begin, pixels * stride),
            epilogue=conv.epilogue.with_views(lambda view: folded(view, start, pixels, pixels)),
            stride=(1, stride),
            padding=(0, max(-origin, 0)),
            pads_end=pads_end and conv.pads_end,
        )

    last = first + rows * pixels
    pieces = (0, 1, first, True), (first, rows, pixels, False), (last, 1, width - last, True)
    return [part(*piece) for piece in pieces if piece[2]]
