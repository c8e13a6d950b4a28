"""Recurrent layers, unrolled over a sequence of fixed length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xgraph.errors import Error
from xgraph.formats.binding import Weights
from xgraph.formats.lstm import Gate, lstm_step
from xgraph.formats.onnx.rules.control import check_iterations
from xgraph.formats.onnx.table import choose, rule
from xgraph.ops.method import check_rank, check_size
from xgraph.value import Value

Activation = Callable[[Value], Value]

_ACTIVATIONS: dict[str, Activation] = {
    "relu": Value.relu,
    "sigmoid": Value.sigmoid,
    "softplus": Value.softplus,
    "tanh": Value.tanh,
}
_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Direction(NamedTuple):
    position: int
    weights: Value
    bias: Value
    activations: list[Activation]


#: From a step's input, already times its weights, and the states, to the next states.
Cell = Callable[[_Direction, Value, Sequence[Value]], Sequence[Value]]


def _activation(name: str, clip: float | None) -> Activation:
    function = choose(_ACTIVATIONS, name.lower(), "activation")
    return function if clip is None else lambda x: function(x.clip(-clip, clip))


def _unroll(
    cell: Cell,
    usual: tuple[str, ...],
    operands: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    *,
    activations: tuple[str, ...] = (),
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
    zero = x.operand(0)
    bias = zero.broadcast_to((len(backward), 2 * state_weights.dims[1])) if bias is None else bias

    results = []
    for i, back in enumerate(backward):
        functions = [_activation(name, clip) for name in names[i * len(usual) :][: len(usual)]]
        input_bias, state_bias = bias[i].split(2)
        layer = _Direction(i, state_weights[i], state_bias, functions)
        inputs = x.fully_connected(input_weights[i], input_bias)
        states: Sequence[Value] = [
            zero.broadcast_to((x.dims[1], size)) if s is None else s[:, i] if layout else s[i]
            for s in initial
        ]
        outputs = {}
        for step in range(check_iterations(x.dims[0]))[:: -1 if back else 1]:
            new = cell(layer, inputs[step], states)
            if lengths is None:
                outputs[step], states = new[0], new
            else:
                going = lengths.expand_dims(1) > step
                outputs[step], states = going.where(new[0], 0), [*map(going.where, new, states)]
        first, *later = (outputs[step] for step in sorted(outputs))
        results.append((first.stack(*later), *states))

    sequence, *finals = (one.stack(*other, axis=-3) for one, *other in zip(*results, strict=True))
    return tuple(v.moveaxis(-2, 0) if layout else v for v in (sequence, *finals))


@rule("RNN", also=[_unroll])
def rnn(
    x: Value,
    w: Weights,
    r: Weights,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    **options: Any,
) -> tuple[Value, ...]:
    def cell(layer: _Direction, step: Value, states: Sequence[Value]) -> list[Value]:
        return [layer.activations[0](step + states[0].fully_connected(layer.weights, layer.bias))]

    return _unroll(cell, ("Tanh",), (x, w, r, bias, lengths), [hidden], **options)


@rule("GRU", also=[_unroll])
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
    def cell(layer: _Direction, step: Value, states: Sequence[Value]) -> list[Value]:
        (f, g), (old,) = layer.activations, states
        inputs, weights, biases = step.split(3, 1), layer.weights.split(3), layer.bias.split(3)
        update, reset = (f(inputs[i] + old.fully_connected(weights[i], biases[i])) for i in (0, 1))
        if linear_before_reset:
            recalled = reset * old.fully_connected(weights[2], biases[2])
        else:
            recalled = (reset * old).fully_connected(weights[2], biases[2])
        return [(1 - update) * g(inputs[2] + recalled) + update * old]

    return _unroll(cell, ("Sigmoid", "Tanh"), (x, w, r, bias, lengths), [hidden], **options)


@rule("LSTM", also=[_unroll])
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
    def cell(layer: _Direction, step: Value, states: Sequence[Value]) -> list[Value]:
        (f, g, h), (old, kept) = layer.activations, states
        gates = (step + old.fully_connected(layer.weights, layer.bias)).split(4, 1)

        def gate(name: Gate, seen: Value) -> Value:
            i = ("input", "output", "forget").index(name)
            if peepholes is None:
                return f(gates[i])
            return f(gates[i] + peepholes[layer.position].split(3)[i] * seen)

        return [*lstm_step(kept, g(gates[3]), gate, h, "forget" if input_forget else None)]

    if options["clip"] is not None:
        raise Error("clip is not supported: runtimes disagree on whether it limits the cell state")
    operands = x, w, r, bias, lengths
    return _unroll(cell, ("Sigmoid", "Tanh", "Tanh"), operands, [hidden, memory], **options)
