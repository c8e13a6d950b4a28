"""Resource variables, whose operators pass handles around and have effects but few results."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from xgraph.errors import Error
from xgraph.formats import flatbuffer as fb
from xgraph.formats.foreign import entry, relabelled, require
from xgraph.formats.tflite.table import options_of
from xgraph.formats.tflite.tensors import Tensors
from xgraph.formats.variables import Variables
from xgraph.value import Value

#: A variable's container and name.
_Key = tuple[str, str]


class Resources:
    """Each variable's value so far. One that is read and later assigned becomes a state."""

    def __init__(
        self,
        variables: Variables,
        main: Sequence[tuple[str, fb.Table]],
        run_subgraph: Callable[[int], None],
    ) -> None:
        """`main` is the main subgraph's operators, with their names."""
        targets = {op.inputs[:1] for name, op in main if name == "ASSIGN_VARIABLE"}
        self._assigned = {
            _key(op) for name, op in main if name == "VAR_HANDLE" and op.outputs in targets
        }
        self._variables, self._run_subgraph = variables, run_subgraph
        self._handles: dict[tuple[Tensors, int], _Key] = {}
        self._initial: dict[_Key, Value] = {}
        self._current: dict[_Key, Value] = {}
        self._is_initializing = False

    def var_handle(self, tensors: Tensors, operator: fb.Table) -> None:
        self._handles[tensors, entry(operator.outputs, 0, "output")] = _key(operator)

    def call_once(self, tensors: Tensors, operator: fb.Table) -> None:
        require(not self._is_initializing, "an initializer cannot call another")
        require(not self._current, "the initializer must run before any variable is used")
        self._is_initializing = True
        try:
            self._run_subgraph(options_of(operator, "CallOnce").init_subgraph_index)
        finally:
            self._is_initializing = False

    def assign_variable(self, tensors: Tensors, operator: fb.Table) -> None:
        values = self._initial if self._is_initializing else self._current
        values[self._key_read_by(tensors, operator)] = tensors[entry(operator.inputs, 1, "input")]

    def read_variable(self, tensors: Tensors, operator: fb.Table) -> None:
        key, index = self._key_read_by(tensors, operator), entry(operator.outputs, 0, "output")
        dtype, quant = tensors.port_dtype(index), tensors.quant(index)
        value = self._current.get(key, self._initial.get(key))
        if value is None:
            zero = Value.new_constant(np.zeros((), dtype), quant)
            value = zero.broadcast_to(tensors.table(index).shape)
        require(value.dtype == dtype, f"the variable holds {value.dtype}, not {dtype}")
        value = relabelled(value, quant)
        if key not in self._current and not self._is_initializing:
            is_state = key in self._assigned
            value = self._variables.declare(key, key[1] or "variable", value) if is_state else value
            self._current[key] = value
        tensors.known[index] = value

    def finish(self) -> None:
        for key, value in self._current.items():
            if key in self._variables:
                self._variables.update(key, value)

    def _key_read_by(self, tensors: Tensors, operator: fb.Table) -> _Key:
        handle = tensors, entry(operator.inputs, 0, "input")
        if handle not in self._handles:
            raise Error("the first input must come from VAR_HANDLE")
        return self._handles[handle]


def _key(var_handle: fb.Table) -> _Key:
    options = options_of(var_handle, "VarHandle")
    return options.container or "", options.shared_name or ""


#: By the name of the builtin operator.
EFFECTS: dict[str, Callable[[Resources, Tensors, fb.Table], None]] = {
    "ASSIGN_VARIABLE": Resources.assign_variable,
    "CALL_ONCE": Resources.call_once,
    "READ_VARIABLE": Resources.read_variable,
    "VAR_HANDLE": Resources.var_handle,
}
