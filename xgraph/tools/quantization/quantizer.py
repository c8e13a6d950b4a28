"""`quantize`: finds a graph's layers, and applies a scheme to them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from xgraph.compiler.rewrite.engine import replace_values, rewrite
from xgraph.compiler.rewrite.fold import fold_node_but_weights
from xgraph.compiler.rewrite.lineage import Lineage
from xgraph.errors import Error
from xgraph.formats.text.labels import labels
from xgraph.graph import Graph
from xgraph.ir import dtypes
from xgraph.ops.convolution import CONV2D, CONV_TRANSPOSE2D
from xgraph.ops.indexing import TAKE
from xgraph.ops.matrix import FULLY_CONNECTED
from xgraph.ops.method import check_choice
from xgraph.tools.display import tracked
from xgraph.tools.quantization import static, weights
from xgraph.tools.quantization.calibration import (
    Samples,
    Statistics,
    checked,
    observe,
    observe_random_tokens,
)
from xgraph.tools.quantization.four_bits import FourBits, picked_experts, plain_layers
from xgraph.value import Value

SCHEMES = ("int8", "dynamic-int8", "int4")

#: A smaller table saves little, and may well hold something other than embeddings.
_SMALLEST_TABLE = 1 << 16


def quantize(
    graph: Graph,
    scheme: str,
    calibration: Samples | None = None,
    *,
    exclude: Iterable[str] = (),
    progress: bool = True,
) -> Graph:
    """The graph with quantized layers, and the same inputs and outputs.

    "int8" rounds the weights and activations of convolutions and fully connected layers, and needs
    `calibration`: an iterable of input dicts. "dynamic-int8" and "int4" apply to fully connected
    layers and need none, though "int4" learns from it which weights matter most. `exclude` names
    layers to leave as they are, as `sensitivity` does.
    """
    quantizer = Quantizer(graph, scheme, exclude)
    return quantizer.apply(quantizer.layers, quantizer.calibrate(calibration, progress), progress)


class Quantizer:
    def __init__(self, graph: Graph, scheme: str, exclude: Iterable[str]) -> None:
        if not isinstance(graph, Graph):
            raise Error(f"quantize takes a Graph, not {type(graph).__name__}; see load()")
        check_choice(scheme, SCHEMES, "quantize: the scheme")
        self.scheme, self._lineage = scheme, Lineage.of(graph)
        origins = {value: value for value in graph.values}
        # Folding puts batch norms into weights, and makes a layer of a matmul by a constant.
        self.graph = rewrite(graph, fold_node_but_weights, origins)
        names = labels(graph)
        layers = {
            node: names[_layer_behind(origins[node])]
            for node in self.graph.nodes
            if _is_layer(node, scheme)
        }
        if not layers:
            kinds = "convolution or " * (scheme == "int8") + "fully connected layer"
            raise Error(f"quantize: {scheme!r} needs a {kinds} with constant float weights")
        excluded = {exclude} if isinstance(exclude, str) else set(exclude)
        aliases = {x: {name, *name.names, *names[origins[x]].names} for x, name in layers.items()}
        if unknown := excluded.difference(*aliases.values()):
            examples = ", ".join(list(layers.values())[:3])
            raise Error(f"quantize: no layer is called {unknown.pop()!r}; the first are {examples}")
        #: What the scheme applies to, with its name in the given graph.
        self.layers = {x: name for x, name in layers.items() if excluded.isdisjoint(aliases[x])}

    def calibrate(self, samples: Samples | None, progress: bool) -> dict[Value, Statistics]:
        if self.scheme == "int4":
            inputs = {layer.inputs[0]: True for layer in plain_layers(self.layers)}
            if samples is None or not inputs:
                return observe_random_tokens(self.graph, inputs, progress)
            samples = checked(samples, "quantize: the calibration of 'int4'")
            return observe(self.graph, inputs, samples, progress)
        if self.scheme != "int8" or not (products := _products(self.layers)):
            return {}
        watched = static.Layout(self.graph, products).to_observe()
        samples = checked(samples, "quantize: the calibration of 'int8'")
        return observe(self.graph, watched, samples, progress)

    def apply(
        self,
        layers: Collection[Value],
        statistics: Mapping[Value, Statistics],
        progress: bool = False,
    ) -> Graph:
        """The graph with these of its layers quantized."""
        layout = static.Layout(self.graph, _products(layers) if self.scheme == "int8" else {})
        converter = static.Converter(layout, statistics)
        # Layers that share weights go on sharing them, and likewise their rounded input.
        rounded = functools.cache(lambda function, constant: function(constant.data))
        dynamic = functools.cache(Value.quantize_dynamic)
        four_bits = FourBits(self.graph, layers if self.scheme == "int4" else (), statistics)
        for node in tracked(self.graph.values, "Rounding weights", progress):
            operands = [converter.real[operand] for operand in node.inputs]
            if node not in layers or node in layout.layers:
                converter.convert(node)
            elif node.op is TAKE and four_bits.is_layer_weights(node.inputs[0]):
                converter.replace(node, four_bits.matrix(node.inputs[0]).gather(operands[1]))
            elif node.op is TAKE:
                table = rounded(weights.by_channel, node.inputs[0])
                converter.replace(node, _rows_of(table, operands[1]))
            elif self.scheme == "int4":
                converter.replace(node, four_bits.layer(node, operands))
            else:
                operands[:2] = dynamic(operands[0]), rounded(weights.by_channel, node.inputs[1])
                converter.replace(node, node.with_inputs(*operands))
        return self._lineage.settled(replace_values(self.graph, converter.real))


def _products(layers: Iterable[Value]) -> dict[Value, None]:
    return dict.fromkeys(layer for layer in layers if layer.op is not TAKE)


def _is_layer(node: Value, scheme: str) -> bool:
    if node.owner is None or node.dtype not in dtypes.FLOATS or any(x.quant for x in node.inputs):
        return False
    if node.op is TAKE:
        table = node.inputs[0]
        return table.ndim == 2 and node.attrs["axis"] == 0 and _has_weights(table, _SMALLEST_TABLE)
    if scheme == "int4" and (experts := picked_experts(node)):
        return _has_weights(experts.constant, 1)
    convolves = scheme == "int8" and node.op in (CONV2D, CONV_TRANSPOSE2D)
    if not (node.op is FULLY_CONNECTED or convolves) or not _has_weights(node.inputs[1], 1):
        return False
    if scheme == "int4":
        return True
    biases = node.inputs[2:] if scheme == "int8" else ()
    return static.sums_fit(node) and all(_has_weights(bias, 1) for bias in biases)


def _has_weights(value: Value, least: int) -> bool:
    data = value.data
    return data is not None and data.size >= least and bool(np.isfinite(data).all())


def _layer_behind(value: Value) -> Value:
    """The layer that `value` is, or that it was folded into."""
    while not value.op.is_product and value.op is not TAKE:
        value = next(operand for operand in value.inputs if operand.owner is not None)
    return value


def _rows_of(table: Value, indices: Value) -> Value:
    """Looks up rows and their scales, so that the table is never widened whole."""
    assert table.data is not None and table.quant is not None
    rows = Value.new_constant(table.data).take(indices, axis=0)
    scales = Value.new_constant(table.quant.scale[:, None]).take(indices, axis=0)
    return rows.astype(dtypes.FLOAT32) * scales
