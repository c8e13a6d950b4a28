"""Recurrent layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from xgraph.errors import Error
from xgraph.formats.binding import Weights
from xgraph.formats.onnx.table import choose, rule
from xgraph.formats.recurrence import Gate, lstm_step, recur
from xgraph.ir.node import Floats
from xgraph.ops.method import check_rank, check_size
from xgraph.value import Value

Activation = Callable[[Value], Value]

#: Each takes an alpha, and then a beta, for as many defaults as it has.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], *tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, 1, 0),
    "elu": (Value.elu, 1),
    "hardsigmoid": (lambda x, alpha, beta: (x * alpha + beta).clip(0, 1), 0.2, 0.5),
    "leakyrelu": (Value.leaky_relu, 0.01),
    "relu": (Value.relu,),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).tanh() * alpha, 1, 1),
    "sigmoid": (Value.sigmoid,),
    "softplus": (Value.softplus,),
    "softsign": (lambda x: x / (abs(x) + 1),),
    "tanh": (Value.tanh,),
    "thresholdedrelu": (lambda x, alpha: (x > alpha).where(x, 0), 1),
}
_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Direction(NamedTuple):
    position: int
    weights: Value
    bias: Value
    activations: list[Activation]


#: From the states, and a step's input times its weights, to the next states.
Cell = Callable[[_Direction, Sequence[Value], Sequence[Value]], Sequence[Value]]


def _activation(name: str, clip: float | None, settings: Sequence[Iterator[float]]) -> Activation:
    function, *defaults = choose(_ACTIVATIONS, name.lower(), "activation")
    numbers = list(map(next, settings, defaults))
    return lambda x: function(x if clip is None else x.clip(-clip, clip), *numbers)


def _layer(
    cell: Cell,
    usual: tuple[str, ...],
    operands: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    *,
    activations: tuple[str, ...] = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: str,
    hidden_size: int | None = None,
    layout: bool = False,
) -> tuple[Value, ...]:
    x, input_weights, state_weights, bias, lengths = operands
    check_rank(x, 3, "the input")
    x = x.swapaxes(0, 1) if layout else x
    backward = choose(_BACKWARD, direction, "direction")
    names, size = activations or usual * len(backward), state_weights.dims[2]
    check_size(state_weights.dims[0], len(backward), "the number of directions")
    check_size(hidden_size or size, size, "hidden_size")
    if len(names) < len(usual) * len(backward):
        raise Error(f"each direction needs {len(usual)} activations")
    settings = iter(activation_alpha), iter(activation_beta)
    functions = [_activation(name, clip, settings) for name in names]
    zero = x.operand(0)
    bias = zero.broadcast_to((len(backward), 2 * state_weights.dims[1])) if bias is None else bias

    results = []
    for i, back in enumerate(backward):
        input_bias, state_bias = bias[i].split(2)
        own = functions[i * len(usual) :][: len(usual)]
        states = [
            (zero if s is None else s[:, i] if layout else s[i]).broadcast_to((x.dims[1], size))
            for s in initial
        ]
        step = functools.partial(cell, _Direction(i, state_weights[i], state_bias, own))
        inputs = x.fully_connected(input_weights[i], input_bias)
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
        inputs, gated = rows[0].split(3, 1), old.dims[1] * (3 if linear_before_reset else 2)
        sums = old.fully_connected(layer.weights[:gated], layer.bias[:gated])
        parts = sums.split(3 if linear_before_reset else 2, 1)
        update, reset = (f(inputs[i] + parts[i]) for i in (0, 1))
        if linear_before_reset:
            recalled = reset * parts[2]
        else:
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
        gates = (rows[0] + old.fully_connected(layer.weights, layer.bias)).split(4, 1)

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
