"""The fused LSTM."""

from __future__ import annotations

from xgraph.formats.foreign import clamped, entry, present, relabelled, require
from xgraph.formats.recurrence import Gate, lstm_step, recur
from xgraph.formats.tflite.layers import factors
from xgraph.formats.tflite.table import ACTIVATIONS, Call, rule
from xgraph.ir import dtypes
from xgraph.ir.quant import Quant
from xgraph.ops.method import check_rank
from xgraph.value import Value

# Positions of inputs. Most come in fours, one for each gate.
_INPUT_WEIGHTS, _STATE_WEIGHTS, _BIASES, _PROJECTION, _STATE, _CELL, _NORMS = (
    1,
    5,
    12,
    16,
    18,
    19,
    20,
)
_INPUT_GATE, _FORGET_GATE, _CELL_GATE, _OUTPUT_GATE = range(4)
_GATES = {"input": _INPUT_GATE, "forget": _FORGET_GATE, "output": _OUTPUT_GATE}
_PEEPHOLES = {_INPUT_GATE: 9, _FORGET_GATE: 10, _OUTPUT_GATE: 11}
#: The position of the state before projection among the intermediates. The gates come first.
_HIDDEN = 4
#: The scale of the int16 numbers that a gate's activation takes.
_GATE_SCALE = 2.0**-12


def _product(x: Value, weights: Value, bias: Value | None = None) -> Value:
    return Value.fully_connected(*factors(x, weights, 1), bias)


def _limited(x: Value, bound: float) -> Value:
    return x.clip(-bound, bound) if bound > 0 else x


class _Layer:
    """The layer in floats."""

    def __init__(self, c: Call) -> None:
        self.c, self.time = c, 0 if c.options.time_major else 1
        # Without an input gate, what is not kept of the cell is replaced.
        gates = range(0 if c.has(_INPUT_WEIGHTS) else 1, 4)
        self.norms = {
            i: (self.real(_NORMS + i), self.real(_BIASES + i)) for i in gates if c.has(_NORMS + i)
        }
        self.peepholes = {i: self.real(at) for i, at in _PEEPHOLES.items() if c.has(at)}
        self.driven = {
            i: self.summed(
                i,
                _product(c[0], c[_INPUT_WEIGHTS + i], None if i in self.norms else c[_BIASES + i]),
            )
            for i in gates
        }

    def real(self, position: int) -> Value:
        return self.c[position].dequantize()

    def summed(self, gate: int, total: Value) -> Value:
        """A gate's sum so far, as it is stored."""
        return total

    def normalized(self, gate: int, total: Value) -> Value:
        return total.layer_norm(*self.norms[gate], eps=1e-8)

    def activated(self, x: Value) -> Value:
        name = self.c.options.cell_activation
        require(name in ("TANH", *ACTIVATIONS), f"the activation {name} is not supported")
        return x.tanh() if name == "TANH" else clamped(x, *ACTIVATIONS[name])

    def new_cell(self, kept: Value, admitted: Value) -> Value:
        return _limited(kept + admitted, self.c.options.cell_clip)

    def new_state(self, hidden: Value) -> Value:
        c = self.c
        if not c.has(_PROJECTION):
            return hidden
        projected = _product(hidden, c[_PROJECTION], c.optional(_PROJECTION + 1))
        return _limited(projected, c.options.projection_clip)

    def zero_state(self) -> Value:
        return Value.lift(0.0)

    def outputs(self) -> Value:
        """Unless the user asks for state, every run starts from zeros, as LiteRT's first does."""
        c = self.c
        batch, sizes = c[0].dims[1 - self.time], c[_STATE_WEIGHTS + _OUTPUT_GATE].dims
        shapes = {_STATE: (batch, sizes[1]), _CELL: (batch, sizes[0])}
        if c.tensors.variables is None:
            zeros = self.zero_state(), Value.lift(0.0)
            initial = list(map(Value.broadcast_to, zeros, shapes.values()))
        else:
            initial = [c.tensors.variable(entry(c.inputs, i, "input"), shapes[i]) for i in shapes]
        inputs = [x.moveaxis(self.time, 0) for x in self.driven.values()]
        outputs, last = recur(self.step, initial, inputs)
        if c.tensors.variables is not None:
            c.tensors.known |= {c.inputs[i]: x for i, x in zip(shapes, last, strict=True)}
        return outputs.moveaxis(0, self.time)

    def step(self, states: list[Value], rows: list[Value]) -> list[Value]:
        (state, cell), driven = states, dict(zip(self.driven, rows, strict=True))

        def total_of(i: int, cell: Value) -> Value:
            total = self.summed(i, driven[i] + _product(state, self.c[_STATE_WEIGHTS + i]))
            if i in self.peepholes:
                total = self.summed(i, total + cell * self.peepholes[i])
            return self.normalized(i, total) if i in self.norms else total

        def gate(name: Gate, cell: Value) -> Value:
            return total_of(_GATES[name], cell).sigmoid()

        coupled: Gate | None = None if _INPUT_GATE in driven else "input"
        candidate = self.activated(total_of(_CELL_GATE, cell))
        hidden, cell = lstm_step(cell, candidate, gate, self.activated, coupled, self.new_cell)
        return [self.new_state(hidden), cell]


def _as_int16(x: Value, scale: float) -> Value:
    """The real numbers that x would be if it were stored as int16."""
    return (x * (1 / scale)).rint().clip(-(1 << 15), (1 << 15) - 1) * scale


class _IntegerLayer(_Layer):
    """The state is int8. Gates and cell are floats that round and saturate as LiteRT's int16 do."""

    def quant(self, indices: tuple[int, ...], position: int) -> Quant:
        quant = self.c.tensors.parameters(entry(indices, position, "quantized tensor"))
        require(quant and quant.per_tensor, "an int8 LSTM needs one scale for each of its tensors")
        return present(quant, "a scale")

    def zero_state(self) -> Value:
        return Value.lift(0.0).quantize(self.quant(self.c.inputs, _STATE))

    def real(self, position: int) -> Value:
        stored = self.c.tensors.integers(self.c.inputs[position])
        if position in range(_BIASES, _BIASES + 4):  # A norm's bias has 10 more bits than its gain.
            scale = self.quant(self.c.inputs, position - _BIASES + _NORMS).scale / 1024
        else:
            scale = self.quant(self.c.inputs, position).scale
        return Value.new_constant(stored.astype(dtypes.FLOAT32) * scale)

    def summed(self, gate: int, total: Value) -> Value:
        if gate not in self.norms:
            return _as_int16(total, _GATE_SCALE)
        return _as_int16(total, float(self.quant(self.c.operator.intermediates, gate).scale))

    def normalized(self, gate: int, total: Value) -> Value:
        return _as_int16(super().normalized(gate, total), _GATE_SCALE)

    def activated(self, x: Value) -> Value:
        """LiteRT's integer kernel has no other activation, whatever the options name."""
        return x.tanh()

    def new_cell(self, kept: Value, admitted: Value) -> Value:
        scale = float(self.quant(self.c.inputs, _CELL).scale)
        cell = _as_int16(_as_int16(kept, scale) + _as_int16(admitted, scale), scale)
        return _limited(cell, min(self.c.options.cell_clip / scale, 1 << 15) // 1 * scale)

    def new_state(self, hidden: Value) -> Value:
        c, quant = self.c, self.quant(self.c.inputs, _STATE)
        hidden = hidden.quantize(self.quant(c.operator.intermediates, _HIDDEN))
        if not c.has(_PROJECTION):
            return relabelled(hidden, quant)
        state = hidden.fully_connected(c[_PROJECTION], c.optional(_PROJECTION + 1), quant=quant)
        # The clip applies to the stored numbers, whatever their zero point.
        bound = min(c.options.projection_clip / float(self.quant(c.outputs, 0).scale), 127) // 1
        if not bound > 0:
            return state
        return state.clip(*(float((n - quant.zero_point) * quant.scale) for n in (-bound, bound)))


@rule("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM")
def _lstm(c: Call) -> Value:
    x = c[0]
    require(
        x.dtype == (dtypes.INT8 if x.quant else dtypes.FLOAT32),
        "the input must be a float or quantized int8",
    )
    require(not c.options.diagonal_recurrent_tensors, "diagonal weights are not supported")
    check_rank(x, 3, "the input")
    return (_IntegerLayer if x.quant else _Layer)(c).outputs()
