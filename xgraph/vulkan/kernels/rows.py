"""Softmax, normalization and dynamic quantization, which rewrite a row from its statistics."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

from xgraph.compiler.guards import typical
from xgraph.compiler.lower.primitives import Normalize, Primitive, QuantizeRows, RoundBlocks
from xgraph.compiler.lower.view import Buffer, View
from xgraph.ir import dims
from xgraph.ir.dims import ceil_divide
from xgraph.ir.dtypes import FLOAT32
from xgraph.vulkan.dispatch import Dispatch, Target, power_of_two
from xgraph.vulkan.shaders.kernel import Kernel, Place, is_vector
from xgraph.vulkan.shaders.linker import Lanes, Operand

#: Rows too few to fill the device are quantized in parts of at least this length.
_SHORTEST_PART = 1024
_LONGEST_WHOLE = 8 * _SHORTEST_PART


class _Rows:
    """A kernel of rows.glsl, which takes each of the `parts` of a row of x for a row."""

    def __init__(self, target: Target, kind: str, x: View, parts: int = 1) -> None:
        self._kind, self._grid = kind, (math.prod(x.shape[:-1]), parts)
        self._count, self._chunks = math.prod(self._grid), ceil_divide(x.shape[-1], 4 * parts) or 1
        chunks = typical(self._chunks)
        is_small = typical(self._count) * chunks <= 1024 * target.cores
        each = 1 if is_small and "norm" not in kind else 4
        sharers = target.threads(min(power_of_two(2 * ceil_divide(chunks, each) - 1), 1024))
        # Even a short row takes enough threads to cover a sector of memory in one access.
        aligned = is_vector(target.stored(x), Place([(0, len(x.shape) - 1), (0, 1)], 4))
        covering = min(chunks if aligned else typical(x.shape[-1]) // 2 - 1, 8)
        sharers = max(sharers, power_of_two(max(covering, 1)))
        self._lane_step = 1 if aligned else sharers
        threads, unroll = target.threads(max(sharers, 128)), min(ceil_divide(chunks, sharers), 4)
        self._per_group, self._round = threads // sharers, 4 * sharers * unroll
        self._length = x.shape[-1] if parts == 1 else 4 * self._chunks
        self.kernel = kernel = Kernel(
            target,
            f"rows_{kind}",
            threads,
            SHARERS=sharers,
            UNROLL=unroll,
            ONE_ROUND=dims.is_below(self._length, self._round + 1),
            LANE_STEP=self._lane_step,
        )
        kernel.define("row_count", lambda: kernel.size(self._count))
        kernel.define("row_length", lambda: kernel.size(self._length))
        kernel.define("load", functools.partial(self.read, x))

    def split(self, index: Operand) -> Lanes:
        """The row and the part."""
        return self.kernel.split(index, self._grid)

    def read(self, view: View, index: Operand, column: Operand) -> Lanes:
        places = self._places(view, index, column)
        return [lane for place in places for lane in self.kernel.read(view, place)]

    def write(self, view: View, index: Operand, column: Operand, lanes: Lanes) -> None:
        for i, place in enumerate(self._places(view, index, column)):
            self.kernel.write(view, place, lanes[i : i + place.lanes])

    def _places(self, view: View, index: Operand, first: Operand) -> Iterator[Place]:
        kernel, (row, part) = self.kernel, self.split(index)
        lanes = 4 if self._lane_step == 1 else 1
        for i in range(0, 4, lanes):
            column = first + i * self._lane_step
            inside = kernel.below(column, self._length, self._round)
            if self._grid[1] > 1:
                column = part * kernel.size(self._length) + column
                inside = kernel.all(inside, kernel.below(column, view.shape[-1]))
            yield Place([(row, len(view.shape) - 1), (column, 1)], lanes, inside)

    def dispatch(self) -> Dispatch:
        return self.kernel.dispatch(self._kind, ceil_divide(self._count, self._per_group))


def normalize(target: Target, primitive: Normalize) -> Iterator[Dispatch]:
    rows = _Rows(target, primitive.kind, primitive.x)
    kernel = rows.kernel
    kernel.define("epsilon", lambda: primitive.eps)

    @kernel.hook
    def store(row: Operand, column: Operand, lanes: Lanes) -> None:
        for op, vector in ("multiply", primitive.weight), ("add", primitive.bias):
            if vector is not None:
                operands = rows.read(vector.broadcast(primitive.x.shape), row, column)
                lanes = kernel.lanewise(f"{op}_float", lanes, operands)
        rows.write(primitive.output, row, column, lanes)

    yield rows.dispatch()


def ranged_buffers(steps: Sequence[Primitive]) -> Iterator[Buffer]:
    """Those whose writers can spare `quantize_rows` a pass, by reporting their extremes."""
    return (s.x.buffer for s in steps if isinstance(s, QuantizeRows) and _is_one_long_row(s.x))


def _is_one_long_row(x: View) -> bool:
    whole = x.is_dense and x.size * x.dtype.itemsize == x.buffer.size
    return whole and x.shape[0] == 1 and typical(x.size) > _LONGEST_WHOLE


def quantize_rows(target: Target, primitive: QuantizeRows) -> Iterator[Dispatch]:
    """A row's range comes from its summary: itself, or the extremes of each of its parts.

    The kernel that wrote the row may have found those already.
    """
    x = summary = primitive.x
    count, length = x.shape
    parts = 1
    if typical(length) > _LONGEST_WHOLE:
        parts = min(typical(length) // _SHORTEST_PART, 2 * target.cores // typical(count))
    writers = target.watched.get(x.buffer, []) if _is_one_long_row(x) else []
    if len(writers) == 1 and (reported := writers[0].extremes):
        summary = View.dense(reported.buffer, FLOAT32, (1, reported.size))
    elif parts > 1:
        summary, first = (
            View.temporary(FLOAT32, (count, 2 * parts)),
            _Rows(target, "range", x, parts),
        )
        first.kernel.define(
            "store_parameters",
            lambda index, *ends: first.kernel.write(summary, Place([(index * 2, 2)], 2), ends),
        )
        yield first.dispatch()
    rows = _Rows(target, "quantize", x, max(parts, 1))
    kernel = rows.kernel
    kernel.define("summary_length", lambda: kernel.size(summary.shape[1]))

    @kernel.hook
    def load_summary(index: Operand, column: Operand) -> Lanes:
        inside = kernel.below(column, summary.shape[1])
        return kernel.read(summary, Place([(rows.split(index)[0], 1), (column, 1)], 4, inside))

    @kernel.hook
    def store(index: Operand, column: Operand, lanes: Lanes) -> None:
        rows.write(primitive.output, index, column, kernel.lanewise("cast_float_int", lanes))

    @kernel.hook
    def store_parameters(index: Operand, *parameters: Operand) -> None:
        row, part = rows.split(index)
        kernel.write(
            primitive.parameters, Place([(row, 1), (0, 1)], 2, kernel.below(part, 1)), parameters
        )

    yield rows.dispatch()


def round_blocks(target: Target, primitive: RoundBlocks) -> Iterator[Dispatch]:
    count, length = primitive.x.shape
    threads = target.threads(256)
    sharers = min(power_of_two(ceil_divide(int(length), 4)), threads)
    kernel = Kernel(target, "round_blocks", threads, SHARERS=sharers)

    def place(block: Operand, column: Operand) -> Place:
        return Place([(block, 1), (column, 1)], 4, kernel.below(block, count))

    kernel.define("block_length", lambda: length)
    kernel.define("load", lambda *at: kernel.read(primitive.x, place(*at)))

    @kernel.hook
    def store(block: Operand, column: Operand, lanes: Lanes) -> None:
        kernel.write(primitive.output, place(block, column), lanes)

    yield kernel.dispatch("round blocks", ceil_divide(count, threads // sharers))
