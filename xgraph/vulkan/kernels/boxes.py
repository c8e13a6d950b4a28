"""Non-maximum suppression, and pooling inside boxes."""

from __future__ import annotations

import math
from collections.abc import Iterator

from xgraph.compiler.lower.primitives import RoiAlign, Suppress
from xgraph.compiler.lower.view import View
from xgraph.ir import dims
from xgraph.ir.dims import Dim, ceil_divide
from xgraph.ir.dtypes import FLOAT32
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.items import in_batches
from xgraph.vulkan.kernels.lookup import checked_index
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand

#: The turns of all its loops that a thread may take in one dispatch.
_MOST_TURNS = 1 << 15


def suppress(target: Target, primitive: Suppress) -> Iterator[Dispatch]:
    scores, output = primitive.x, primitive.output
    rows, boxes = math.prod(scores.shape[:2]), scores.shape[2]
    threads = target.threads(64 if target.info.kind == "cpu" else 1024)
    left = View.temporary(FLOAT32, (rows, boxes))

    def batch(target: Target, first: Dim, turns: Dim) -> Dispatch:
        kernel = Kernel(target, "suppress", threads)

        @kernel.hook
        def load_box(row: Operand, box: Operand) -> Lanes:
            image = kernel.split(row, scores.shape[:2])[0]
            return kernel.read(primitive.boxes, Place([(image, 1), (box, 1), (0, 1)], 4))

        @kernel.hook
        def scores_of(row: Operand) -> Operand:
            kernel.pointer(left.buffer)
            return kernel.address(left, row * kernel.size(boxes), writes=True)

        def at(row: Operand, column: Operand) -> Place:
            return Place([(row, 2), (column, 1)])

        kernel.define("given_score", lambda *place: kernel.read(scores, at(*place))[0])
        kernel.define("load_kept", lambda *place: kernel.read(output, at(*place))[0])
        kernel.define("store_kept", lambda row, i, box: kernel.write(output, at(row, i), [box]))
        kernel.define("settings", lambda: kernel.read(primitive.settings, Place([(0, 1)], 4)))
        _define_sizes(kernel, row_count=rows, box_count=boxes, first_turn=first, turn_count=turns)
        return kernel.dispatch("suppress", rows)

    loops = ceil_divide(boxes, threads) + threads.bit_length() + 2
    most = dims.maximum(_MOST_TURNS // loops, 1)
    yield from (batch(*part) for part in in_batches(target, output.shape[2], most))


def roi_align(target: Target, primitive: RoiAlign) -> Iterator[Dispatch]:
    x, output, threads = primitive.x, primitive.output, target.threads(128)
    shape = *output.shape[:3], ceil_divide(output.shape[3], 4)

    def batch(target: Target, first: Dim, count: Dim) -> Dispatch:
        kernel = Kernel(target, "roi_align", threads, TAKES_MAX=primitive.takes_max)

        def samples(bins: View, axis: int, item: Operand) -> Lanes:
            at = kernel.split(item, shape)
            return kernel.read(bins, Place([(at[0], 1), (at[axis], 1), (0, 1)], 4))

        def channels(item: Operand, *pixel: Operand) -> Place:
            *own, chunk = kernel.split(item, shape)
            return Place([(at, 1) for at in (*(pixel or own), chunk * 4)], 4)

        @kernel.hook
        def image_of(item: Operand) -> Operand:
            box = Place([(kernel.split(item, shape)[0], 1)])
            return checked_index(kernel, primitive.images, box, x.shape[0])

        kernel.define("samples_down", lambda item: samples(primitive.rows, 1, item))
        kernel.define("samples_across", lambda item: samples(primitive.columns, 2, item))
        kernel.define("pixel", lambda *at: kernel.read(x, channels(*at)))
        kernel.define("load", lambda item: kernel.read(output, channels(item)))
        kernel.define("store", lambda item, total: kernel.write(output, channels(item), total))
        kernel.define("image_size", lambda: list(map(kernel.size, x.shape[1:3])))
        kernel.define("most_samples", lambda: list(map(kernel.size, primitive.most_samples)))
        _define_sizes(kernel, item_count=math.prod(shape), first_sample=first, sample_count=count)
        return kernel.dispatch("roi_align", ceil_divide(math.prod(shape), threads))

    most = math.prod(primitive.most_samples)
    yield from (batch(*part) for part in in_batches(target, most, _MOST_TURNS))


def _define_sizes(kernel: Kernel, **sizes: Dim) -> None:
    for name, size in sizes.items():
        kernel.define(name, lambda size=size: kernel.size(size))
