"""Decides whether a convolution skips the taps in its padding; see native/cpu/kernels/regions.h.

Otherwise it reads a window, which stores the padding.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from xgraph.compiler.choices import choose
from xgraph.compiler.guards import rounded
from xgraph.compiler.lower.primitives import Conv
from xgraph.compiler.lower.view import View
from xgraph.cpu import costs
from xgraph.cpu.records import PLACES
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, window_of
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import Array


def is_padded(conv: Conv) -> bool:
    spare = (size - read for size, read in zip(conv.x.shape[-3:-1], _read_size(conv), strict=True))
    return any(conv.padding) or (conv.pads_end and not all(map(dims.never_negative, spare)))


def _read_size(conv: Conv) -> tuple[Dim, Dim]:
    """The rows and columns that the windows span, padding included."""
    window = window_of(conv, conv.weights.shape[-3:-1])
    return (conv.output.shape[-3] - 1) * window.stride + window.rows, window.width


def is_skipped(target: Target, conv: Conv, pays: Callable[[Conv], bool]) -> bool:
    if math.prod(conv.weights.shape[-3:-1]) == 1 or not is_padded(conv):
        return False

    def ways() -> list[bool]:
        return [False, True] if _may_skip(target, conv) else []

    usual = pays(conv) and _may_skip(target, conv)
    return choose("padding", conv.nodes, usual, ways, ("stored", "skipped").__getitem__)


def fills_tiles(conv: Conv, fewest_pixels: int) -> bool:
    """Whether there is padding worth skipping, and each region keeps the matrix kernel busy."""
    # Each question about a dynamic size is a guard, so those that are seldom true come first.
    is_dilated = _smallest_region(conv) >= fewest_pixels
    can_fill = is_dilated or _can_stack(conv)
    if not (can_fill and _padding_reaches(conv, costs.LEAST_SKIPPED_PERCENT)):
        return False
    return is_dilated or rounded(conv.output.shape[0]) * _smallest_region(conv) >= fewest_pixels


def dwarfs_image(conv: Conv) -> bool:
    """Whether it is so large that even a kernel with few terms gains by skipping it."""
    has_large_regions = _smallest_region(conv) >= costs.FEWEST_PIXELS_ALONE
    return has_large_regions and _padding_reaches(conv, costs.DWARFING_PERCENT)


def is_batch_of_tiny_images(conv: Conv) -> bool:
    """It rests on no dynamic size, so that weights are packed once for every size."""
    batch, pixels = conv.output.shape[0], math.prod(conv.output.shape[1:3])
    is_tiny = any(conv.padding) and dims.is_below(pixels, costs.MOST_TINY_PIXELS + 1)
    return is_tiny and not dims.is_below(batch, costs.FEWEST_STACKED_IMAGES) and _can_stack(conv)


def _smallest_region(conv: Conv) -> int:
    """The pixels in the smallest region of an image, if that is wider than the filter."""
    axes = zip(conv.weights.shape[1:3], conv.dilation, conv.stride, strict=True)
    return math.prod(dims.ceil_divide(gap, stride) for taps, gap, stride in axes if taps != 1)


def _padding_reaches(conv: Conv, percent: int) -> bool:
    """Whether the padding has at least this share of the image's pixels."""
    read, image = (math.prod(map(rounded, size)) for size in (_read_size(conv), conv.x.shape[1:3]))
    return 100 * (read - image) >= percent * image


def _may_skip(target: Target, conv: Conv) -> bool:
    """Padding is zero, which an infinite or NaN weight turns into NaN."""
    weights = conv.weights
    if conv.integer is not None or not weights.is_constant:
        return conv.integer is not None

    def make() -> list[Array]:
        return [np.array([conv.has_finite(weights)])]

    return bool(target.weights.derived(weights, ("finite", conv.weight_quant), make)[0][0])


def _as_one_image(view: View) -> View | None:
    images, rows, *rest = view.shape
    return view.reshape((1, images * rows, *rest))


def _can_stack(conv: Conv) -> bool:
    views = conv.output, conv.x, *conv.epilogue.operands
    return conv.output.shape[0] != 1 and all(map(_as_one_image, views))


def stacked_images(conv: Conv) -> Dim:
    """How many images the matrix kernel takes together, so that small regions fill its tiles."""
    batch = conv.output.shape[0]
    stacks = _smallest_region(conv) < costs.FEWEST_PIXELS_ALONE and _can_stack(conv)
    return batch if stacks and rounded(batch) >= costs.FEWEST_STACKED_IMAGES else 1


def stacked(task: Task, images: Dim) -> Task:
    """The task, with the rows of its images one after the other if it takes them together."""
    if images in (0, 1):
        return task
    places = [PLACES[name] for name in ("OUT", "INPUT", "RESIDUAL")]
    operands = [v and _as_one_image(v) if i in places else v for i, v in enumerate(task.operands)]
    task = task._replace(operands=tuple(operands), can_fill_window=False)
    return task._replace(shape=task.output.shape)
