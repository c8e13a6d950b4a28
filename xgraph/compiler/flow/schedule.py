"""Decides which block computes each node.

A first pass gives every node a *home*, as late as it can. A second starts from the outputs, and
adds to each block what others ask of it. So a result that nothing uses is never computed.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeAlias

import attrs

from xgraph.compiler.flow.statements import (
    Call,
    If,
    Output,
    Repeat,
    Share,
    Slot,
    Statement,
    Variable,
)
from xgraph.compiler.rewrite.fold import scalar
from xgraph.graph import Graph, missing_values
from xgraph.ir import dims
from xgraph.ir.dtypes import INT64
from xgraph.ir.in_place import APPEND, DONATED
from xgraph.ir.quant import DYNAMIC
from xgraph.ops import control
from xgraph.ops.control import COND, LOOP, MOST_FOUND_SIZES, RESULT, SIZE
from xgraph.ops.indexing import ARANGE, SLICE
from xgraph.ops.shape import BROADCAST, RESHAPE
from xgraph.value import Value

_BARRIERS = COND, LOOP, SIZE


@attrs.frozen(eq=False)
class _Block:
    call: Call
    scope: _Scope
    slots: dict[Value, Slot] = attrs.Factory(dict)


#: A block, or a function that gives a slot. For a cond or a loop it takes a result's index, and for
#: a size it only makes sure that the variable is set.
_Home: TypeAlias = _Block | Callable[..., Any]


@attrs.frozen(eq=False)
class _Scope:
    """The whole graph, a branch, or a loop's body."""

    statements: list[Statement]
    homes: ChainMap[Value, _Home]

    def inner(self, statements: list[Statement]) -> _Scope:
        return _Scope(statements, self.homes.new_child())


def schedule(graph: Graph) -> tuple[list[Slot], list[Statement]]:
    """The slots of the inputs, and what computes the outputs from them."""
    inputs = {value: Slot(value) for value in graph.sources}
    donated = {x: inputs[x.inputs[0]] for x in graph.nodes if x.op is DONATED}
    updates = {graph.results[x.attrs["output"]]: slot for x, slot in donated.items()}
    given = inputs | donated
    root = _Scope([], ChainMap({x: functools.partial(given.__getitem__, x) for x in given}))
    scheduler = _Scheduler(graph, updates)
    results = {
        position: x.copy() if x.op is RESULT or x in given else x
        for position, x in enumerate(graph.results)
        if x not in donated or x.attrs["output"] != position
    }
    scheduler.place(root, list(results.values()))
    for position, result in results.items():
        scheduler.deliver(root, result, Output(position))
    while scheduler.pending:
        scheduler.pending.pop()()
    return list(inputs.values()), root.statements


class _Scheduler:
    def __init__(self, graph: Graph, updates: dict[Value, Slot]) -> None:
        self._found = graph.found_sizes
        #: The new value of each donated state, which later blocks find in the state's own slot.
        self._updates = updates
        #: What the second pass has yet to do. Recursion would be as deep as the graph.
        self.pending: list[Callable[[], object]] = []
        self._number = functools.cache(_number)
        self._counters: set[Value] = set()

    def place(self, scope: _Scope, wanted: Sequence[Value]) -> None:
        levels: dict[Value, int] = {}
        barriers: dict[int, list[Value]] = {}
        for node in self._homeless(scope, wanted):
            earlier = (levels[x] + (x.op in _BARRIERS) for x in self._needs(node) if x in levels)
            levels[node] = max(earlier, default=0)
            if node.op in _BARRIERS:
                barriers.setdefault(levels[node], []).append(node)
        for _, nodes in sorted(barriers.items()):
            self._place_in_blocks(scope, [x for node in nodes for x in self._needs(node)])
            for node in nodes:
                place: Any = {COND: self._cond, LOOP: self._loop, SIZE: self._size}[node.op]
                scope.homes[node] = functools.cache(place(scope, node))
        self._place_in_blocks(scope, wanted)

    def _needs(self, node: Value) -> Sequence[Value]:
        needed = control.eager_needs(node, self._found)
        return (self._number(node, needed[0]), *needed[1:]) if node.op in _BARRIERS else needed

    def _homeless(self, scope: _Scope, wanted: Iterable[Value]) -> tuple[Value, ...]:
        return missing_values(wanted, scope.homes, self._needs)

    def _place_in_blocks(self, scope: _Scope, wanted: Sequence[Value]) -> None:
        nodes = self._homeless(scope, wanted)
        for node in nodes:
            if node.op is RESULT:
                scope.homes[node] = functools.partial(self._result, scope, node)
        for group in self._groups([node for node in nodes if node.op is not RESULT]):
            block = _Block(Call(), scope)
            scope.statements.append(block.call)
            scope.homes.update(dict.fromkeys(group, block))

    def _groups(self, nodes: list[Value]) -> list[list[Value]]:
        """One group, unless that would use too many found sizes."""
        names = {node: self._found_names(node) for node in nodes}
        if len(set().union(*names.values())) <= MOST_FOUND_SIZES:
            return [nodes]
        groups: list[list[Value]] = [[]]
        later: set[Value] = set()
        used: set[str] = set()
        for node in nodes:
            own = names[node]
            if not own and later.isdisjoint(node.inputs):
                groups[0].append(node)
                continue
            if own <= used:
                is_apart = len(own) <= MOST_FOUND_SIZES < len(used)
            else:
                is_apart = own.isdisjoint(used) or len(own | used) > MOST_FOUND_SIZES
            if is_apart:
                groups.append([])
                used = set()
            groups[-1].append(node)
            later.add(node)
            used |= own
        return groups

    def _found_names(self, node: Value) -> set[str]:
        return self._found.keys() & names_of([node, *node.inputs], [node])

    def _size(self, scope: _Scope, node: Value) -> Callable[..., Any]:
        return lambda: self.deliver(scope, self._needs(node)[0], control.size_name(node))

    def _cond(self, scope: _Scope, node: Value) -> Callable[[int], Slot]:
        branches, statement = control.branches_of(node), If(node)
        scope.statements.append(statement)
        ends = []
        for results, statements in zip(
            branches[1:3], (statement.if_true, statement.if_false), strict=True
        ):
            self.place(inner := scope.inner(statements), results)
            statements.append(share := Share())
            ends.append((inner, share, results))
        decide = functools.cache(lambda: self.deliver(scope, self._needs(node)[0], node))

        def result(index: int) -> Slot:
            slot = Slot(branches.if_true[index])
            decide()
            for inner, share, results in ends:
                self._share_later(share, slot, inner, results[index])
            return slot

        return result

    def _loop(self, scope: _Scope, node: Value) -> Callable[[int], Slot]:
        loop, start, end = control.loop_of(node), Share(), Share()
        repeats = self._number(node, loop.repeats)
        sizes = [x for value in loop.parameters for x in control.sizes_used(value, self._found)]
        ends = [*sizes, repeats, *loop.updates]
        inside = missing_values(ends, scope.homes, lambda x: control.needs(x, self._found))
        varying = control.varying(loop, inside, self._found)
        # What to set each variable to. Where the flow can count, each step saves two stages.
        numbers, (counter, limit) = {repeats: repeats}, _counted(loop, varying)
        if counter is not None:
            self._counters.add(counter)
            repeats = (limit - counter.inputs[0]).maximum(1)
            numbers = {repeats: repeats, counter: counter.inputs[0].copy()}
        wanted = [*sizes, *numbers.values(), *loop.updates]
        entry, repeat = If(node), Repeat(repeats, counter)
        scope.statements.extend([start, entry])
        prologue = scope.inner(entry.if_true)
        body = prologue.inner(repeat.body)

        @functools.cache
        def decide() -> None:
            self.deliver(scope, self._needs(node)[0], node)
            for variable, number in numbers.items():
                self.deliver(body, number, variable)

        @functools.cache
        def carried(index: int) -> Slot:
            slot = Slot(parameter := loop.parameters[index])
            self.pending.append(decide)
            self._share_later(start, slot, scope, parameter.inputs[0])
            self._share_later(end, slot, body, loop.updates[index])
            return slot

        for index, parameter in enumerate(loop.parameters):
            body.homes[parameter] = functools.partial(carried, index)
        # What is the same in every step runs once, and only if there is a step.
        needed = (x for x in self._homeless(body, wanted) if x in varying)
        operands = (x for value in needed for x in control.eager_needs(value, self._found))
        self.place(prologue, [x for x in (*wanted, *operands) if x not in varying])
        entry.if_true.append(repeat)
        self.place(body, sizes)  # Nodes that read a parameter may not name its sizes.
        self.place(body, wanted)
        repeat.body.append(end)
        return carried

    def _share_later(self, share: Share, target: Slot, scope: _Scope, source: Value) -> None:
        self.pending.append(lambda: share.sources.update({target: self._slot(scope, source)}))

    def _result(self, scope: _Scope, node: Value) -> Slot:
        return self._call_home(scope, node.inputs[0], node.attrs["index"])

    def _call_home(self, scope: _Scope, node: Value, *arguments: int) -> Slot:
        home = scope.homes[node]
        assert not isinstance(home, _Block)
        return home(*arguments)

    def _slot(self, scope: _Scope, value: Value) -> Slot:
        self._find_sizes(scope, names_of([value]))
        if not isinstance(home := scope.homes[value], _Block):
            return home()
        if value in self._updates:
            return self._updates[value]
        if value not in home.slots:
            self.deliver(scope, value, home.slots.setdefault(value, Slot(value)))
        return home.slots[value]

    def deliver(self, scope: _Scope, value: Value, target: Slot | Variable | Output) -> None:
        block = scope.homes[value]
        assert isinstance(block, _Block)
        block.call.outputs.append((value, target))
        self.pending.append(functools.partial(self._include, block, value))

    def _include(self, block: _Block, value: Value) -> None:
        call, scope = block.call, block.scope
        if value in call.nodes or value in call.inputs or any(value is x for x in call.counters):
            return
        if value in self._counters:
            call.counters.append(value)
        elif scope.homes[value] is block or self._is_repeated(value):
            call.nodes.add(value)
            self._find_sizes(scope, names_of([value], [value]))
            self.pending += [functools.partial(self._include, block, x) for x in value.inputs]
        else:
            call.inputs[value] = self._slot(scope, value)

    def _find_sizes(self, scope: _Scope, names: set[str]) -> None:
        for name in sorted(names & self._found.keys()):
            self._call_home(scope, self._found[name])

    def _is_repeated(self, value: Value) -> bool:
        """Whether each block that uses it has it, as that costs nothing or no slot can hold it."""
        if value.data is not None or value.quant is DYNAMIC:
            return True
        is_free = may_be_repeated(value) and value not in self._updates
        return is_free and len(self._found_names(value)) <= MOST_FOUND_SIZES


def may_be_repeated(node: Value) -> bool:
    """Whether blocks may compute it again, and so read its operand later than its home does."""
    if node.op is SLICE:  # The part in use of a state that is appended to.
        whole = node.inputs[0]
        return whole.op is APPEND or (whole.op is DONATED and not whole.attrs["is_overwritten"])
    return node.op in (ARANGE, BROADCAST, RESHAPE) or node.quant is DYNAMIC


def _counted(loop: control.Loop[Value], varying: Container[Value]) -> tuple[Value | None, Value]:
    """The parameter that goes up by 1 for as long as it is below a fixed value, and that value."""
    if loop.repeats.op.name == "less":
        after, limit = loop.repeats.inputs
        is_fixed = limit.dtype == INT64 and limit not in varying
        for parameter, update in zip(loop.parameters, loop.updates, strict=True):
            is_stepped = update is after and after.op.name == "add" and after.inputs[0] is parameter
            if is_fixed and is_stepped and not parameter.dims and scalar(after.inputs[1]) == 1:
                return parameter, limit
    return None, loop.repeats


def _number(reader: Value, value: Value) -> Value:
    """A node of its own for what a barrier reads, so that it has a block to come from."""
    return value.copy() if value.dtype == INT64 else value.astype(INT64)


def names_of(values: Iterable[Value], nodes: Iterable[Value] = ()) -> set[str]:
    """The dynamic sizes in the shapes of these values, and in the attributes of these nodes."""
    spans = [item for node in nodes for item in node.attrs.values() if type(item) is tuple]
    return dims.names_in(*{dim for span in [*spans, *(x.dims for x in values)] for dim in span})
