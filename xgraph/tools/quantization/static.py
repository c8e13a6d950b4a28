"""The "int8" scheme: integer layers, with integer activations between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping

import numpy as np

from xgraph.compiler.rewrite.engine import use_counts
from xgraph.compiler.rewrite.integer_ops import clamps_nothing, only_chooses
from xgraph.graph import Graph
from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array
from xgraph.ir.quant import Quant
from xgraph.ops.convolution import CONV_TRANSPOSE2D
from xgraph.ops.elementwise import CLAMP
from xgraph.ops.matrix import FULLY_CONNECTED
from xgraph.ops.quantization import quantize_array, real_values
from xgraph.ops.shape import CONCATENATE, PAD
from xgraph.tools.quantization import weights
from xgraph.tools.quantization.calibration import Statistics
from xgraph.value import Value

#: These work on integers, and round to a range of their own.
_REQUANTIZING = {
    "add",
    "subtract",
    "multiply",
    "clamp",
    "concatenate",
    "avg_pool2d",
    "mean",
    "resize",
}
#: A bias may fill this much of the int32 accumulator; the products get the rest.
_LARGEST_BIAS = 2.0**29


def sums_fit(layer: Value) -> bool:
    """Whether the layer's integer sums are sure to fit the accumulator."""
    terms = math.prod(map(int, layer.inputs[1].dims[1:]))
    return terms * 127 * 255 < 2**31 - _LARGEST_BIAS


class Layout:
    """Which values of a graph are held as integers, and whose range each one takes.

    An op between layers works on integers if all its data can, and a layer reads what it gives.
    Any other stays in floats: it mostly runs in a layer's epilogue, where rounding gains nothing.
    """

    def __init__(self, graph: Graph, layers: Collection[Value]) -> None:
        self.layers = layers
        outputs, uses = set(graph.results), use_counts(graph)
        possible: set[Value] = set()
        for node in graph.nodes:
            operands = _data_operands(node)
            if node not in outputs and (
                node in layers or (operands and possible.issuperset(operands))
            ):
                possible.add(node)

        self.integer: set[Value] = set()
        #: For each value that is needed as integers, the one whose range it takes.
        self.ranges: dict[Value, Value] = {}
        for node in reversed(graph.nodes):
            if node in self.ranges and node in possible:
                self.integer.add(node)
            if node in layers:
                self.ranges.setdefault(node.inputs[0], node.inputs[0])
            elif node in self.integer:
                # What the only reader would clip or drop may as well saturate now.
                commutes = only_chooses(node) or node.op in (CLAMP, CONCATENATE)
                for x in _data_operands(node):
                    self.ranges[x] = self.ranges[node] if commutes and uses[x] == 1 else x

    def to_observe(self) -> dict[Value, bool]:
        """The values to calibrate on, and whether a layer reads each."""
        inputs = (layer.inputs[0] for layer in self.layers)
        return dict.fromkeys(self.ranges.values(), False) | dict.fromkeys(inputs, True)


class Converter:
    """Rebuilds a graph in a layout, one value after another."""

    def __init__(self, layout: Layout, statistics: Mapping[Value, Statistics]) -> None:
        self._layout, self._statistics = layout, statistics
        self._quants = {value: statistics[value].quant() for value in set(layout.ranges.values())}
        #: What stands for each old value: in its own dtype, and as int8 where that is needed.
        self.real: dict[Value, Value] = {}
        self._stored: dict[Value, Value] = {}
        self._layer_input = functools.cache(self._evened)

    def convert(self, node: Value) -> None:
        layout, new = self._layout, node
        quant = self._quants[layout.ranges[node]] if node in layout.integer else None
        operands = [self.real[operand] for operand in node.inputs]
        if node in layout.layers:
            x = node.inputs[0]
            stored, gains = self._layer_input(x, _evening_strength(node))
            new = _integer_layer(node, stored, gains, self._statistics[x].channel_means, quant)
        elif quant and only_chooses(node):
            x = self._stored[node.inputs[0]]
            new = node.with_inputs(x, *([x.operand(0)] if node.op is PAD else operands[1:]))
        elif quant:
            new = _requantizing(node, [self._stored[x] for x in node.inputs], quant)
        elif operands:
            new = node.with_inputs(*operands)
        self.replace(node, new)

    def replace(self, node: Value, new: Value) -> None:
        self.real[node] = new if node.quant else new.dequantize().astype(node.dtype)
        if node in self._layout.integer:
            self._stored[node] = new
        elif node in self._layout.ranges:
            self._stored[node] = new.quantize(self._quants[self._layout.ranges[node]])

    def _evened(self, x: Value, strength: float) -> tuple[Value, Array]:
        """x as int8, and the gain on each channel, which the weights that read it must undo."""
        evened = None if x in self._layout.integer else self._statistics[x].evened(strength)
        if evened is None:
            return self._stored[x], np.ones(1, np.float32)
        gains, quant = evened
        return (self.real[x].astype(np.float32) * gains).quantize(quant), gains


def _evening_strength(layer: Value) -> float:
    """How much of the imbalance between its input's channels a layer's weights should take on.

    A depthwise filter has a scale to itself, so it loses nothing. Transformers have the same few
    wide channels for every input, and do best with half. In images they vary with the content.
    """
    if layer.op is FULLY_CONNECTED:
        return 0.5
    return float(layer.inputs[1].dims[-1] == 1)


def _data_operands(node: Value) -> tuple[Value, ...]:
    """The operands that would be integers in the node's integer form; none if it has none."""
    return node.inputs[:1] if only_chooses(node) else node.inputs * (node.op.name in _REQUANTIZING)


def _requantizing(node: Value, operands: list[Value], quant: Quant) -> Value:
    if node.op is CLAMP and operands[0].quant == quant and clamps_nothing(node, operands[0]):
        return operands[0]
    return Value.apply(node.op, *operands, quant=quant, **node.attrs)


def _integer_layer(
    layer: Value, x: Value, gains: Array, means: Array, quant: Quant | None
) -> Value:
    kernel, *given = (np.asarray(operand.data, np.float32) for operand in layer.inputs[1:])
    bias = given[0].astype(np.float64) if given else np.zeros(len(kernel))
    kernel = (kernel / _under(kernel, gains)).astype(np.float32, copy=False)
    assert x.quant is not None
    # A channel with next to no weights gets a coarser scale, so that its bias still fits.
    rounded = weights.by_channel(kernel, abs(bias) / x.quant.scale / _LARGEST_BIAS)
    assert rounded.quant is not None and rounded.data is not None
    if layer.op is not CONV_TRANSPOSE2D:  # There, each output meets only some of the weights.
        # The bias takes up what the rounding of the weights adds to the mean output.
        shifts = (real_values(rounded, rounded.data) - kernel) * _under(kernel, means * gains)
        bias -= shifts.reshape(len(kernel), -1).sum(1)
    unit = Quant(x.quant.scale * rounded.quant.scale, axis=0)
    offsets = Value.new_constant(quantize_array(bias, unit, dtypes.INT32), unit)
    return Value.apply(layer.op, x, rounded, offsets, quant=quant, **layer.attrs)


def _under(kernel: Array, by_channel: Array) -> Array:
    """A figure for each input channel, laid out to broadcast against weights that have groups."""
    if by_channel.size == 1:
        return by_channel
    groups = by_channel.reshape(-1, *[1] * (kernel.ndim - 2), kernel.shape[-1])
    return np.repeat(groups, len(kernel) // len(groups), axis=0)
