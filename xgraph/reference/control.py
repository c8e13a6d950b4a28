"""Defines what branches, loops and sizes found at run time mean: a node runs when it is needed."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from xgraph.errors import Error
from xgraph.graph import Graph, missing_values
from xgraph.ir import dims
from xgraph.ir.dtypes import Array
from xgraph.ir.node import resized
from xgraph.ops.control import (
    COND,
    LOOP,
    RESULT,
    SIZE,
    branches_of,
    check_found,
    eager_needs,
    loop_of,
    needs,
    size_name,
    varying,
)
from xgraph.ops.quantization import Contents
from xgraph.ops.size_checks import explained
from xgraph.value import Value

Trace: TypeAlias = Iterator[tuple[Value, Contents]]


class Interpreter:
    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Array],
        evaluate: Callable[[Value, Sequence[Contents]], Contents],
    ) -> None:
        self._graph, self._evaluate = graph, evaluate
        #: Each value so far as a node of fixed shape, and its contents.
        self._known: dict[Value, tuple[Value, Contents]] = {}
        self._results: dict[Value, list[Contents]] = {}
        self.sizes: dict[str, int] = {}
        #: The node that is being computed.
        self.current: Value | None = None
        for value, array in zip(graph.sources, inputs, strict=True):
            self.sizes |= {
                str(dim): size for dim, size in zip(value.dims, array.shape, strict=True)
            }
            self._hold(value, array)

    def trace(self) -> Trace:
        """Each value that the run computes, as often as it does."""
        for value in self._graph.sources:
            yield value, self._known[value][1]
        yield from self._compute(self._graph.results)

    def contents(self, wanted: Sequence[Value]) -> list[Contents]:
        """Computes no more than these need."""
        collections.deque(self._compute(wanted), 0)
        return self._contents(wanted)

    def _compute(self, wanted: Sequence[Value]) -> Trace:
        found = self._graph.found_sizes
        for value in missing_values(wanted, self._known, lambda x: eager_needs(x, found)):
            if value in self._known:  # A branch has needed it meanwhile.
                continue
            if value.op is COND or value.op is LOOP:
                yield from (self._cond if value.op is COND else self._loop)(value)
                self._hold(value, np.array(True))
            else:
                self.current = value
                self._apply(value)
            yield value, self._known[value][1]

    def _contents(self, values: Sequence[Value]) -> list[Contents]:
        return [self._known[value][1] for value in values]

    def _hold(self, value: Value, contents: Contents) -> None:
        fixed = Value.new_input(np.shape(contents), value.dtype, value.quant, None)
        self._known[value] = fixed, contents

    def _apply(self, value: Value) -> None:
        operands, size_of = self._contents(value.inputs), dims.evaluator(self.sizes)
        if value.data is not None:
            self._known[value] = value, value.data
        elif value.op is SIZE:
            self.sizes[size_name(value)] = check_found(int(np.asarray(operands[0])))
            self._hold(value, operands[0])
        elif value.op is RESULT:
            self._hold(value, self._results[value.inputs[0]][value.attrs["index"]])
            if (actual := self._known[value][0].dims) != tuple(map(size_of, value.dims)):
                raise Error(f"a branch or a loop gave shape {actual} for {value.signature}")
        else:
            inputs = [self._known[operand][0] for operand in value.inputs]
            try:
                fixed = value.with_inputs(*inputs, **resized(value.attrs, size_of))
            except Error as error:
                raise explained(value, error, size_of) from None
            self._known[value] = fixed, self._evaluate(fixed, operands)

    def _cond(self, cond: Value) -> Trace:
        predicate, if_true, if_false, _ = branches_of(cond)
        chosen = if_true if self._known[predicate][1] else if_false
        yield from self._compute(chosen)
        self._results[cond] = self._contents(chosen)

    def _loop(self, node: Value) -> Trace:
        loop = loop_of(node)
        found, ends = self._graph.found_sizes, [loop.repeats, *loop.updates]
        changing = varying(
            loop, missing_values(ends, self._known, lambda x: needs(x, found)), found
        )
        goes_on, *carried = self._contents([loop.enters, *(x.inputs[0] for x in loop.parameters)])
        while goes_on:
            for parameter, contents in zip(loop.parameters, carried, strict=True):
                self._hold(parameter, contents)
                yield parameter, contents
            yield from self._compute(ends)
            goes_on, *carried = self._contents(ends)
            for value in changing:
                self._known.pop(value, None)
        self._results[node] = carried
