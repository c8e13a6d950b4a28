"""The "int4" scheme, which rounds with the most care the weights that meet the largest inputs."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from xgraph.compiler.lower.narrow_weights import StoredWeights, stored_weights
from xgraph.compiler.rewrite.engine import use_counts
from xgraph.graph import Graph
from xgraph.ir.array_pool import ArrayPool
from xgraph.ir.dtypes import FLOAT32, Array
from xgraph.ops.indexing import TAKE
from xgraph.ops.matrix import FULLY_CONNECTED, MATMUL
from xgraph.ops.normalization import LAYER_NORM, RMS_NORM
from xgraph.tools.quantization import weights
from xgraph.tools.quantization.calibration import Statistics
from xgraph.value import Value

#: What every channel counts beside its own mean square, as a part of the average channel's. It
#: protects those that the samples happened to leave quiet.
_LEAST_IMPORTANCE = 0.1
#: A channel's weights grow by this power of its importance. More would coarsen their neighbours.
_BOOST = 0.15
_TRIAL_ROWS = 64


def picked_experts(node: Value) -> StoredWeights | None:
    """The weights of a product that picks them at run time, if they are not quantized."""
    found = stored_weights(node) if node.op in (FULLY_CONNECTED, MATMUL) else None
    return None if found is None or found.indices is None or found.constant.quant else found


def plain_layers(layers: Collection[Value]) -> list[Value]:
    """Those whose weights are one constant matrix."""
    return [node for node in layers if node.op is not TAKE and node.inputs[1].data is not None]


class FourBits:
    """Makes the int4 forms of some of a graph's layers. `statistics` are of any of their inputs."""

    def __init__(
        self, graph: Graph, layers: Collection[Value], statistics: Mapping[Value, Statistics]
    ) -> None:
        self._statistics, self._pool = statistics, ArrayPool()
        self._rounded: dict[int, Value] = {}
        self._experts = functools.cache(_rounded_experts)
        self._in_blocks = functools.cache(_in_blocks)
        self._divided = functools.cache(self._divided_norm)
        #: What each matrix multiplies.
        self._inputs: defaultdict[int, dict[Value, None]] = defaultdict(dict)
        plain = plain_layers(layers)
        for node in plain:
            self._inputs[self._key(node.inputs[1])][node.inputs[0]] = None
        tables = {self._key(node.inputs[0]) for node in layers if node.op is TAKE}
        unshared = {key for key, inputs in self._inputs.items() if len(inputs) == 1} - tables
        readers = defaultdict(list)
        for node in plain:
            if self._key(node.inputs[1]) in unshared:
                readers[node.inputs[0]].append(node.inputs[1])
        #: Large channels of a norm shrink at no cost, and their weights grow and so round finer.
        self._boosts: dict[Value, Array] = {}
        uses = use_counts(graph)
        for x, matrices in readers.items():
            if len(matrices) == uses[x] and _has_constant_gains(x):
                importance = self._importance([x])
                if _helps(boosts := importance**_BOOST, importance, matrices):
                    self._boosts[x] = boosts

    def is_layer_weights(self, table: Value) -> bool:
        return self._key(table) in self._inputs

    def matrix(self, constant: Value) -> Value:
        """Layers that share weights go on sharing them."""
        if (key := self._key(constant)) not in self._rounded:
            inputs = list(self._inputs[key])
            boosts = self._boosts.get(inputs[0], np.ones(1, FLOAT32))
            importance = self._importance(inputs) / np.square(boosts)
            self._rounded[key] = weights.by_block(constant.data, importance, boosts)  # type: ignore[arg-type]
        return self._rounded[key]

    def layer(self, node: Value, operands: Sequence[Value]) -> Value:
        x, given, *bias = operands
        if picked := picked_experts(node):
            chosen = self._experts(picked.constant, picked.is_transposed).gather(_indices(given))
            stored = chosen.reshape(*given.dims[:-2], *chosen.dims[-2:])
            stored = stored.swapaxes(-1, -2) if node.op is MATMUL else stored
        else:
            stored = self.matrix(node.inputs[1])
        x = self._divided(node.inputs[0], x) if node.inputs[0] in self._boosts else x
        return node.with_inputs(self._in_blocks(x), stored, *bias)

    def _key(self, constant: Value) -> int:
        return id(self._pool.shared(constant.data))  # type: ignore[arg-type]

    def _importance(self, inputs: Sequence[Value]) -> Array:
        """How much the square of an error counts in each input channel. The mean is 1."""
        seen = [self._statistics[x] for x in inputs if x in self._statistics]
        squares = sum((s.channel_mean_squares for s in seen), np.zeros(int(inputs[0].dims[-1])))
        squares += _LEAST_IMPORTANCE * squares.mean() or 1
        return (squares / squares.mean()).astype(FLOAT32)

    def _divided_norm(self, old: Value, new: Value) -> Value:
        affine = (np.asarray(part.data, FLOAT32) / self._boosts[old] for part in old.inputs[1:])
        return new.with_inputs(new.inputs[0], *map(Value.new_constant, affine))


def _has_constant_gains(x: Value) -> bool:
    affine = x.inputs[1:] if x.op in (LAYER_NORM, RMS_NORM) else ()
    return bool(affine) and all(part.data is not None and not part.quant for part in affine)


def _helps(boosts: Array, importance: Array, matrices: Sequence[Value]) -> bool:
    """It does not help weights that were trained or rounded to fit 4 bits as they are."""
    rows = np.concatenate([np.asarray(m.data[:_TRIAL_ROWS], FLOAT32) for m in matrices])  # type: ignore[index]
    boosted = weights.block_error(rows, importance / np.square(boosts), boosts)
    return boosted < weights.block_error(rows, importance)


def _rounded_experts(experts: Value, is_transposed: bool) -> Value:
    assert experts.data is not None
    return weights.by_block(experts.data.swapaxes(1, 2) if is_transposed else experts.data)


def _in_blocks(x: Value) -> Value:
    """A row that does not divide into blocks stays in floats."""
    return x.quantize_dynamic(block=weights.BLOCK) if x.dims[-1] % weights.BLOCK == 0 else x


def _indices(picked: Value) -> Value:
    while picked.op is not TAKE:
        picked = picked.inputs[0]
    return picked.inputs[1]
