"""Tasks for depthwise convolution."""

from __future__ import annotations

import math

import numpy as np

from xgraph import _native
from xgraph.compiler.lower.primitives import Conv
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS
from xgraph.cpu import costs
from xgraph.cpu.kernels import packing, padding
from xgraph.cpu.kernels.elementwise import copy_task
from xgraph.cpu.kernels.epilogue import Epilogue
from xgraph.cpu.kernels.packing import Layout
from xgraph.cpu.records import STRIP_SHAPES
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, nbytes, slide_fields, window_of
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOAT32, INT8, INT32, INT64, Array

_PANEL = 64
#: A byte less its zero point is a sum of at most this many signed bytes.
_MOST_LAYERS = 3


def suits(conv: Conv) -> bool:
    outputs, height, width, depth = conv.weights.shape[-4:]
    fits = _MOST_LAYERS * height * width <= _native.MAX_DEPTHWISE_TAPS
    if not (outputs == conv.groups > 1 and depth == 1 and fits):
        return False
    return conv.integer is None or all(
        view.is_constant for view in (conv.weights, conv.integer.bias) if view is not None
    )


def _centered(conv: Conv) -> Array:
    """Integer weights [channels, height, width], less their zero points."""
    assert conv.weight_quant is not None
    zero_points = conv.weight_quant.zero_point.reshape(-1, 1, 1)
    return conv.weights.array()[..., 0].astype(INT64) - zero_points


def _zipped_order(channels: int, lanes: int) -> Array:
    """The channel in each lane of each panel, as native/cpu/kernels/byte_strip.h has them."""
    panel = 4 * lanes
    order = np.arange(dims.round_up(channels, panel)).reshape(-1, panel)
    # A last panel that is half empty or more repeats its channels.
    left = channels - order[-1, 0]
    period = min(size for size in (16, 32, 64) if size >= left)
    order[-1] = order[-1, 0] + np.arange(panel) % period
    return order.reshape(-1, lanes // 4, 4, 4).swapaxes(1, 2).ravel().clip(max=channels - 1)


def _as_words(weights: Array, taps: int, width: int) -> tuple[View, int]:
    """Integer weights [channels, words, width, taps], and the count of layers that they need."""
    layers: list[Array] = []
    while not layers or weights.any():
        layers.append(weights.clip(-128, 127))
        # The kernel starts each layer half a filter further down than the one before.
        weights = np.roll(weights - layers[-1], -(weights.shape[1] // 2), 1)
    rows = np.concatenate(layers, 1).astype(INT8).reshape(len(weights), -1, width)
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % taps), (0, 0)))
    words = rows.reshape(len(rows), -1, taps, width).swapaxes(2, 3)
    return View.constant(words.copy()), len(layers)


def _strip_shape(conv: Conv) -> int:
    stride, dilation = conv.stride[1], conv.dilation[1]
    shares_loads = dilation == 1 or (stride == 1 and dilation <= costs.MOST_STRIP_DILATION)
    return STRIP_SHAPES.get(f"{conv.weights.shape[2]},{stride}", 0) if shares_loads else 0


def _skips_padding(target: Target, conv: Conv) -> bool:
    """Integer weights hold four taps in a word, which cannot be taken apart."""
    fits = conv.integer is None and math.prod(conv.weights.shape[1:3]) <= costs.MOST_TERMS_IN_A_LANE
    return fits and padding.is_skipped(target, conv, padding.dwarfs_image)


def depthwise_tasks(target: Target, conv: Conv, epilogue: Epilogue) -> list[Task]:
    isa, integer, quant = target.isa, conv.integer, conv.weight_quant
    channels, height, width, _ = conv.weights.fixed_shape
    dot = isa.dot("float32" if integer is None else "int8")
    shape, skips, unit = _strip_shape(conv), _skips_padding(target, conv), isa.lanes * dot.taps
    widest = dims.round_up(channels, unit)
    layout = Layout(dot.dtype, unit if integer else widest if skips else min(_PANEL, widest))
    plain, start, layers, extras = conv.weights, conv.bias, 1, []
    fields: dict[str, Dim] = {}
    if integer is not None:
        centered, order = _centered(conv), _zipped_order(channels, isa.lanes)
        plain, layers = _as_words(centered[order], dot.taps, width if shape else 1)
        shift = dot.shift_for(conv.x.dtype)
        bias = 0 if integer.bias is None else integer.bias.array()
        sums = bias - (integer.zero_point + shift) * centered.sum((1, 2))
        start = View.constant(sums[order].astype(INT32))
        fields = {"integer": 1, "flip": 0x80808080 * bool(shift)}
        scale = np.full(channels, integer.scale, FLOAT32)
        extras = [View.constant(scale), conv.bias, View.constant(scale[order])]
    (weights,), packing_tasks = packing.packed_weights(
        target,
        conv.weights,
        ("depthwise", layout, quant, shape),
        [layout.shape(plain.shape)],
        lambda packed: packing.pack(
            target, plain if integer else packing.real_weights(plain, quant), layout, packed
        ),
    )
    source, kernel = copy_task(isa, conv.x), (height, width)
    if skips:
        fields = {"images": 1, "top": conv.padding[0], "left": conv.padding[1]}
    per_vector = costs.DEPTHWISE_WORD * weights.shape[-2] + epilogue.cycles_per_vector
    task = Task(
        "depthwise",
        conv.output.shape,
        (
            epilogue.output,
            conv.x if skips else source.output,
            weights,
            start,
            epilogue.residual,
            *extras,
        ),
        RECORDS["Depthwise"](
            **epilogue.fields,
            **slide_fields(conv, kernel),
            **fields,
            dot=dot.number,
            shape=shape,
            layers=layers,
        ),
        conv.output.size / isa.lanes * per_vector,
        unit,
        None if skips else window_of(conv, kernel)._replace(channelwise=True, alignment=unit),
        has_panels=integer is not None,
        weight_bytes=nbytes(weights),
        arithmetic=dot.dtype,
        source=None if skips else source,
    )
    return [*packing_tasks, task]
