"""The fused LSTM, unrolled over its steps."""

from __future__ import annotations

from xgraph.formats.composites import along
from xgraph.formats.foreign import clamped, require
from xgraph.formats.tflite.layers import factors
from xgraph.formats.tflite.table import ACTIVATIONS, Call, rule
from xgraph.ir import dtypes
from xgraph.ops.method import check_rank, integer
from xgraph.value import Value

_MAX_STEPS = 10_000
# Positions of inputs. The weights and biases come in fours: input, forget, cell and output gate.
_INPUT_WEIGHTS, _STATE_WEIGHTS, _BIASES, _PROJECTION = 1, 5, 12, 16
_PEEPHOLES = {0: 9, 1: 10, 3: 11}
_LAYER_NORMS = range(20, 24)


def _product(x: Value, weights: Value, bias: Value | None = None) -> Value:
    return Value.fully_connected(*factors(x, weights, 1), bias)


@rule("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM")
def _lstm(c: Call) -> Value:
    """Every run starts from a state of zeros, as LiteRT's first does."""
    options, activation = c.options, c.options.cell_activation
    require(c[0].dtype == dtypes.FLOAT32, "only a float32 input is supported")
    require(not any(map(c.has, _LAYER_NORMS)), "layer normalization is not supported")
    require(not options.diagonal_recurrent_tensors, "diagonal weights are not supported")
    require(activation in ("TANH", *ACTIVATIONS), f"the activation {activation} is not supported")
    check_rank(c[0], 3, "the input")
    time = 0 if options.time_major else 1
    steps = integer(c[0].dims[time], "the number of steps")
    c.tensors.unrolled += steps
    require(
        steps and c.tensors.unrolled <= _MAX_STEPS,
        f"a model may have 1 to {_MAX_STEPS} steps in all",
    )
    # Without an input gate, what is not kept of the cell is replaced.
    gates = range(0 if c.has(_INPUT_WEIGHTS) else 1, 4)
    driven = {i: _product(c[0], c[_INPUT_WEIGHTS + i], c[_BIASES + i]) for i in gates}

    def activated(x: Value) -> Value:
        return x.tanh() if activation == "TANH" else clamped(x, *ACTIVATIONS[activation])

    def limited(x: Value, bound: float) -> Value:
        return x.clip(-bound, bound) if bound > 0 else x

    def gate(i: int, cell: Value) -> Value:
        terms = [along(driven[i], time, len(states))]
        if states:
            terms.append(_product(states[-1], c[_STATE_WEIGHTS + i]))
        if i in _PEEPHOLES and c.has(_PEEPHOLES[i]):
            terms.append(cell * c[_PEEPHOLES[i]].dequantize())
        return sum(terms[1:], terms[0])

    states: list[Value] = []
    cell = Value.lift(0.0)
    for _ in range(steps):
        kept = gate(1, cell).sigmoid()
        admitted = gate(0, cell).sigmoid() if 0 in gates else 1 - kept
        cell = limited(kept * cell + admitted * activated(gate(2, cell)), options.cell_clip)
        state = gate(3, cell).sigmoid() * activated(cell)
        if c.has(_PROJECTION):
            projected = _product(state, c[_PROJECTION], c.optional(_PROJECTION + 1))
            state = limited(projected, options.projection_clip)
        states.append(state)
    return states[0].stack(*states[1:], axis=time)
