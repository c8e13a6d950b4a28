"""Recurrent layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from xgraph.errors import Error
from xgraph.formats.binding import Weights
from xgraph.formats.foreign import present, require
from xgraph.formats.onnx.operands import Operand, constant, plain
from xgraph.formats.onnx.rules.activations import ACTIVATIONS
from xgraph.formats.onnx.rules.quantization import quantized_weights
from xgraph.formats.onnx.table import choose, rule
from xgraph.formats.recurrence import Gate, lstm_step, recur
from xgraph.ir.node import Floats
from xgraph.ops.method import check_rank, check_size
from xgraph.value import Value

Activation = Callable[[Value], Value]
ByDirection = Value | list[Value]

_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Direction(NamedTuple):
    position: int
    weights: Value
    bias: Value
    activations: list[Activation]


#: From the states, and a step's input times its weights, to the next states.
Cell = Callable[[_Direction, Sequence[Value], Sequence[Value]], Sequence[Value]]


def _activation(name: str, clip: float | None, settings: Sequence[Iterator[float]]) -> Activation:
    function, *defaults = choose(ACTIVATIONS, name.lower(), "activation")
    numbers = list(map(next, settings, defaults))
    return lambda x: function(x if clip is None else x.clip(-clip, clip), *numbers)


def _product(x: Value, weights: Value, bias: Value) -> Value:
    """Quantized weights take their input quantized too, with one range for all of it."""
    return (x.quantize_dynamic(x.ndim) if weights.quant else x).fully_connected(weights, bias)


def _layer(
    cell: Cell,
    usual: tuple[str, ...],
    operands: tuple[Value, ByDirection, ByDirection, Value | None, Value | None],
    initial: Sequence[Value | None],
    *,
    activations: tuple[str, ...] = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
) -> tuple[Value, ...]:
    x, input_weights, state_weights, bias, lengths = operands
    check_rank(x, 3, "the input")
    x = x.swapaxes(0, 1) if layout else x
    backward = choose(_BACKWARD, direction, "direction")
    names, size = activations or usual * len(backward), state_weights[0].dims[1]
    check_size(len(list(state_weights)), len(backward), "the number of directions")
    check_size(hidden_size or size, size, "hidden_size")
    if len(names) < len(usual) * len(backward):
        raise Error(f"each direction needs {len(usual)} activations")
    settings = iter(activation_alpha), iter(activation_beta)
    functions = [_activation(name, clip, settings) for name in names]
    zero = x.operand(0)
    gates = state_weights[0].dims[0]
    bias = zero.broadcast_to((len(backward), 2 * gates)) if bias is None else bias

    results = []
    for i, back in enumerate(backward):
        input_bias, state_bias = bias[i].split(2)
        own = functions[i * len(usual) :][: len(usual)]
        states = [
            (zero if s is None else s[:, i] if layout else s[i]).broadcast_to((x.dims[1], size))
            for s in initial
        ]
        step = functools.partial(cell, _Direction(i, state_weights[i], state_bias, own))
        inputs = _product(x, input_weights[i], input_bias)
        outputs, last = recur(step, states, [inputs], lengths, back)
        results.append((outputs, *last))

    sequence, *finals = (one.stack(*other, axis=-3) for one, *other in zip(*results, strict=True))
    return tuple(v.moveaxis(-2, 0) if layout else v for v in (sequence, *finals))


@rule("RNN", also=[_layer])
def rnn(
    x: Value,
    w: Weights,
    r: Weights,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    **options: Any,
) -> tuple[Value, ...]:
    def cell(layer: _Direction, states: Sequence[Value], rows: Sequence[Value]) -> list[Value]:
        recalled = states[0].fully_connected(layer.weights, layer.bias)
        return [layer.activations[0](rows[0] + recalled)]

    return _layer(cell, ("Tanh",), (x, w, r, bias, lengths), [hidden], **options)


@rule("GRU", also=[_layer])
def gru(
    x: Value,
    w: Weights,
    r: Weights,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    linear_before_reset: bool,
    **options: Any,
) -> tuple[Value, ...]:
    def cell(layer: _Direction, states: Sequence[Value], rows: Sequence[Value]) -> list[Value]:
        (f, g), (old,) = layer.activations, states
        inputs, gated = rows[0].split(3, 1), 2 * old.dims[1]
        if linear_before_reset:
            parts = old.fully_connected(layer.weights, layer.bias).split(3, 1)
            update, reset = (f(inputs[i] + parts[i]) for i in (0, 1))
            recalled = reset * parts[2]
        else:
            sums = old.fully_connected(layer.weights[:gated], layer.bias[:gated])
            update, reset = f(rows[0][:, :gated] + sums).split(2, 1)
            recalled = (reset * old).fully_connected(layer.weights[gated:], layer.bias[gated:])
        return [(1 - update) * g(inputs[2] + recalled) + update * old]

    return _layer(cell, ("Sigmoid", "Tanh"), (x, w, r, bias, lengths), [hidden], **options)


@rule("LSTM", also=[_layer])
def lstm(
    x: Value,
    w: Weights,
    r: Weights,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: bool,
    **options: Any,
) -> tuple[Value, ...]:
    def cell(layer: _Direction, states: Sequence[Value], rows: Sequence[Value]) -> list[Value]:
        (f, g, h), (old, kept) = layer.activations, states
        gates = (rows[0] + _product(old, layer.weights, layer.bias)).split(4, 1)

        def gate(name: Gate, seen: Value) -> Value:
            i = ("input", "output", "forget").index(name)
            if peepholes is None:
                return f(gates[i])
            return f(gates[i] + peepholes[layer.position].split(3)[i] * seen)

        return [*lstm_step(kept, g(gates[3]), gate, h, "forget" if input_forget else None)]

    if options["clip"] is not None:
        raise Error("clip is not supported: runtimes disagree on whether it limits the cell state")
    operands = x, w, r, bias, lengths
    return _layer(cell, ("Sigmoid", "Tanh", "Tanh"), operands, [hidden, memory], **options)


@rule("com.microsoft.DynamicQuantizeLSTM", also=[_layer])
def dynamic_quantize_lstm(
    x: Value, *operands: Operand, input_forget: bool = False, **options: Any
) -> tuple[Value, ...]:
    """The operands are LSTM's, and then the scales and zero points of both weights."""
    require(len(operands) == 11, "it takes 12 inputs")

    def by_direction(*given: Operand) -> Any:
        stored, scales, zeros = (constant(present(x, "a weight or its scale")) for x in given)
        axis = 0 if scales.ndim == 2 else None
        triples = zip(stored.swapaxes(1, 2), scales, zeros, strict=True)
        return [quantized_weights(w, np.asarray(s), np.asarray(z), axis) for w, s, z in triples]

    weights = by_direction(operands[0], *operands[7:9]), by_direction(operands[1], *operands[9:])
    others = (None if operand is None else plain(operand) for operand in operands[2:7])
    return lstm(x, *weights, *others, input_forget=input_forget, **options)
