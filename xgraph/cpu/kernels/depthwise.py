"""Tasks for depthwise convolution."""

from __future__ import annotations

import attrs
import numpy as np

from xgraph import _native
from xgraph.compiler.lower.formula import copy_of
from xgraph.compiler.lower.primitives import Conv, Map
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS
from xgraph.cpu.kernels import packing
from xgraph.cpu.kernels.elementwise import copy_task
from xgraph.cpu.kernels.epilogue import Finish
from xgraph.cpu.kernels.packing import Layout, Work
from xgraph.cpu.records import STRIP_SHAPES
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, nbytes, slide_fields, window_reach
from xgraph.ir.dtypes import FLOAT32, INT8, INT32, INT64, Array

_PANEL = 64
#: With more outputs for each channel, the matrix kernel is as fast.
_MOST_REPEATS = 4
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


def without_multiplier(target: Target, work: Work, conv: Conv) -> Conv:
    """Repeats each input channel for its outputs, if those are too few to fill a vector."""
    if conv.groups == 1:
        return conv
    outputs = int(conv.weights.shape[-4])
    multiplier = outputs // conv.groups
    if not 1 < multiplier <= min(target.isa.lanes // 2, _MOST_REPEATS):
        return conv
    repeated = View.temporary(conv.x.dtype, (*conv.x.shape[:-1], outputs))
    plain = attrs.evolve(conv, x=repeated, groups=outputs)
    if not suits(plain):
        return conv
    copies = packing.split(repeated, -1, conv.groups, multiplier)
    work.append(Map(copies, copy_of(conv.x.restrided(copies.shape, (*conv.x.strides, 0)))))
    return plain


def _centered(conv: Conv) -> Array:
    """Integer weights [channels, height, width], less their zero points."""
    assert conv.weight_quant is not None
    zero_points = conv.weight_quant.zero_point.reshape(-1, 1, 1)
    return conv.weights.array()[..., 0].astype(INT64) - zero_points


def _zipped_order(channels: int, lanes: int) -> Array:
    """The channel in each lane of each panel, as native/cpu/kernels/byte_strip.h has them."""
    panel = 4 * lanes
    order = np.arange(channels + -channels % panel).reshape(-1, panel)
    # A last panel that is half empty or more repeats its channels.
    left = channels - order[-1, 0]
    period = min(size for size in (16, 32, 64) if size >= left)
    order[-1] = order[-1, 0] + np.arange(panel) % period
    return order.reshape(-1, lanes // 4, 4, 4).swapaxes(1, 2).ravel().clip(max=channels - 1)


def _as_steps(weights: Array, taps: int, width: int) -> tuple[View, int]:
    """Integer weights [channels, steps, width, taps], and the count of layers that they need."""
    layers: list[Array] = []
    while not layers or weights.any():
        layers.append(weights.clip(-128, 127))
        weights = weights - layers[-1]
    rows = np.concatenate(layers, 1).astype(INT8).reshape(len(weights), -1, width)
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % taps), (0, 0)))
    steps = rows.reshape(len(rows), -1, taps, width).swapaxes(2, 3)
    return View.constant(steps.copy()), len(layers)


def depthwise_task(target: Target, work: Work, conv: Conv, finish: Finish) -> Task:
    isa, integer, quant = target.isa, conv.integer, conv.weight_quant
    channels, height, width, _ = conv.weights.fixed_shape
    dot = isa.dot("float32" if integer is None else "int8")
    shape = STRIP_SHAPES.get(f"{width},{conv.stride[1]}", 0) if conv.dilation[1] == 1 else 0
    unit = isa.lanes * dot.taps
    layout = Layout(
        dot.dtype, min(_PANEL, channels + -channels % unit) if integer is None else unit
    )
    plain, start, layers, fields, extras = conv.weights, conv.bias, 1, {}, []
    if integer is not None:
        centered, order = _centered(conv), _zipped_order(channels, isa.lanes)
        plain, layers = _as_steps(centered[order], dot.taps, width if shape else 1)
        shift = dot.shift_for(conv.x.dtype)
        bias = 0 if integer.bias is None else integer.bias.array()
        sums = bias - (integer.zero_point + shift) * centered.sum((1, 2))
        start = View.constant(sums[order].astype(INT32))
        fields = {"integer": 1, "flip": 0x80808080 * bool(shift)}
        scale = np.full(channels, integer.scale, FLOAT32)
        extras = [View.constant(scale), conv.bias, View.constant(scale[order])]
    (weights,) = packing.made_by(
        target,
        work,
        conv.weights,
        ("depthwise", layout, quant, shape),
        [layout.shape(plain.shape)],
        lambda packed: packing.pack(
            plain if integer else packing.real_weights(plain, quant), layout, packed
        ),
    )
    source, kernel = copy_task(isa, conv.x), (height, width)
    return Task(
        "depthwise",
        conv.output.shape,
        [finish.output, source.output, weights, start, finish.residual, *extras],
        RECORDS["Depthwise"](
            **finish.fields,
            **slide_fields(conv, kernel),
            **fields,
            dot=dot.number,
            shape=shape,
            layers=layers,
        ),
        conv.output.size / isa.lanes * (0.7 * weights.shape[-2] + finish.cycles_per_vector),
        unit,
        window_reach(conv, kernel)._replace(channelwise=True, alignment=unit),
        has_panels=integer is not None,
        weight_bytes=nbytes(weights),
        arithmetic=dot.dtype,
        source=source,
    )
