"""Describes a session's states to native/runtime/state.h, and takes them through a run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xgraph import _native
from xgraph.compiler.guards import Guards
from xgraph.compiler.program import Signature, plain_program, shape_or_open
from xgraph.compiler.records import RECORDS, Text, numbered
from xgraph.compiler.state import Storage, capacity_name
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.ir.dtypes import Array
from xgraph.runtime.backend import Backend, Data, Executable, Ranges, StateBuffer
from xgraph.runtime.state import State

_UPDATES = numbered(_native.UPDATES)
#: One layout serves every run, so it cannot choose by guards as a program does. The run's own
#: program refuses the sizes that these two would.
_WITHOUT_GUARDS = dims.FUNCTIONS | {
    "broadcast": lambda *sizes: functools.reduce(_broadcast, sizes),
    "not_one": lambda size: size,
}


class Turn(NamedTuple):
    """A state that a run holds, with room for that run."""

    resident: _native.Resident
    #: Every size of the run.
    sizes: dict[str, int]

    def ports(self) -> tuple[list[Any], list[Any]]:
        """What follows the graph's own inputs, and its own outputs. An open update gets None."""
        ports = [_buffer(*x) if isinstance(x, tuple) else x for x in self.resident.ports()]
        return ports[: len(ports) // 2], ports[len(ports) // 2 :]

    def run(self, executable: Executable, ins: list[Data], outs: list[Data]) -> list[Array] | None:
        """Returns the graph's own open outputs."""
        values, updates = self.ports()
        self.resident.start()
        made = executable.run(ins + values, outs + updates)
        found = [
            np.require(made.pop(), requirements=("C", "A")) if made and update is None else None
            for update in reversed(updates)
        ]
        self.resident.finish(tuple(reversed(found)))
        return made


def _buffer(address: int, allocation: object) -> StateBuffer:
    buffer = StateBuffer(address)
    buffer.allocation = allocation
    return buffer


def _broadcast(a: dims.Dim, b: dims.Dim) -> dims.Dim:
    is_one = dims.is_positive(a) - dims.is_positive(a - 1)
    return a + is_one * (b - 1)


class StateLayout:
    def __init__(self, graph: Graph, storages: Sequence[Storage], backend: Backend) -> None:
        self.graph, self._backend = graph, backend
        self.positions = {state.name: i for i, state in enumerate(graph.states)}
        #: The sizes that some state has.
        self.held = frozenset(dims.names_in(*(d for x in graph.states for d in x.value.dims)))
        pairs = zip(graph.states, storages, strict=True)
        appended = {str(x.value.dims[kept.axis]) for x, kept in pairs if kept.axis is not None}
        #: The name of the capacity of each size that is appended to.
        self._capacities = {x: capacity_name(graph, x) for x in graph.state_dims if x in appended}
        self._order = [*graph.dynamic_dims, *self._capacities.values()]
        self.code = self._encode(storages)
        dtypes = tuple(state.dtype for state in graph.states)
        self._program = backend.load_state_layout(self.code, dtypes * 2)

    def numbers(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """The sizes as C takes them."""
        return tuple(sizes.get(name, -1) for name in self.graph.dynamic_dims)

    def with_capacities(self, ranges: Ranges) -> Ranges:
        """Programs do not depend on a capacity, so one that is large enough stands for all."""
        most = 4 * sum(high for _, high in ranges.values()) + _native.LEAST_CAPACITY
        return {**ranges, **dict.fromkeys(self._capacities.values(), (most, most))}

    @contextlib.contextmanager
    def turn(self, state: object, input_sizes: dict[str, int]) -> Iterator[Turn]:
        """Holds the state, on the device and with room for this run."""
        if not isinstance(state, State):
            raise Error(
                "this graph has state; pass state=session.new_state()"
                + f", not {state!r:.60}" * (state is not None)
            )
        with state._held():
            if state._graph is not self.graph:
                if state._digest() != self.graph.digest:
                    raise Error("the state belongs to another graph")
                state._graph = self.graph
            resident = self._placed(state, input_sizes)
            sizes = resident.plan(self.numbers(input_sizes))
            yield Turn(resident, dict(zip(self._order, sizes, strict=True)))

    def run_directly(
        self, state: object, arrays: tuple[Any, ...], explain: Callable[..., None]
    ) -> Any:
        """The results, if C can do the whole run, as it can each step of a stream. Else None."""
        if not isinstance(state, State):
            return None
        state._acquire()
        try:
            if state._resident is None or state._layout is not self or state._pending:
                return None
            return state._resident.run(self._backend.programs, arrays)
        except Error as error:
            explain(self.graph, arrays, state, error)
            raise
        finally:
            state._lock.release()

    def _placed(self, state: State, input_sizes: dict[str, int]) -> _native.Resident:
        """Nothing that the state holds changes, even if this fails."""
        resident, arrays = state._resident, state._pending
        sizes = state._agreed_sizes()
        if resident is None or not self._is_like(state._layout):
            if resident:
                arrays = dict(zip(state, state._arrays(input_sizes), strict=True))
            resident = _native.Resident(self._program)
        if arrays or resident is not state._resident:
            # Arrays need buffers at once, so they cannot wait for the run to give its sizes.
            known = self.numbers(input_sizes | sizes if arrays else sizes)
            resident.change(known, tuple(map(arrays.get, self.positions)))
        state._resident, state._layout, state._pending = resident, self, {}
        return resident

    def _is_like(self, other: StateLayout) -> bool:
        return (self.code, self._backend.memory) == (other.code, other._backend.memory)

    def _encode(self, storages: Sequence[Storage]) -> bytes:
        graph, names, records = self.graph, Text(), []
        for state, storage in zip(graph.states, storages, strict=True):
            update = "open" if graph.is_open(state.update) else "swapped"
            records.append(
                RECORDS["StateValue"](
                    name=names.add(state.name),
                    update=_UPDATES["donated" if storage.is_donated else update],
                    axis=-1 if storage.axis is None else storage.axis,
                    overwrites=storage.overwrites,
                )
            )
        for name in graph.dynamic_dims:
            capacity = self._capacities.get(name)
            records.append(
                RECORDS["StateSize"](
                    name=names.add(name),
                    is_held=name in self.held,
                    is_own=name in graph.state_dims,
                    capacity=self._order.index(capacity) if capacity else -1,
                )
            )
        size_of = dims.evaluator({x: dims.named(x) for x in graph.dynamic_dims}, _WITHOUT_GUARDS)
        signature = Signature(
            [(state.dtype, state.value.dims) for state in graph.states],
            [(x.dtype, tuple(map(size_of, shape_or_open(graph, x.update)))) for x in graph.states],
            Guards(dict.fromkeys(graph.dynamic_dims, 0)),
        )
        return plain_program(signature, b"".join(x.data for x in records) + names.data)
