"""Writes statements as the code that native/runtime/flow.h describes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from xgraph import _native
from xgraph.compiler.flow.blocks import Block, given_sizes, make_block, overwritten_inputs
from xgraph.compiler.flow.schedule import schedule
from xgraph.compiler.flow.statements import (
    Call,
    If,
    Output,
    Repeat,
    Share,
    Slot,
    Statement,
    Variable,
    flattened,
)
from xgraph.compiler.guards import Guards
from xgraph.compiler.program import Signature, plain_program, shape_or_open
from xgraph.compiler.records import RECORDS, Code, numbered, words
from xgraph.graph import Graph
from xgraph.ir.in_place import DONATED
from xgraph.value import Value

_KINDS = numbered(_native.COMMANDS)


class Flow(NamedTuple):
    header: Code
    commands: list[list[int]]
    #: The sizes that the first variables stand for.
    given: list[str]
    #: One of each set of blocks that compile alike, in the order of their numbers in the code.
    blocks: list[Block]
    #: By the position of each `call` in the code: that number, and the call's own block.
    calls: dict[int, tuple[int, Block]]

    def program(self, graph: Graph, guards: Guards) -> bytes:
        # A run gives the sizes in the order of its guards.
        places = {i: list(guards.sizes).index(name) for i, name in enumerate(self.given)}
        fields: list[int] = []
        for kind, a, b in self.commands:
            fields += kind, places.get(a, a) if kind == _KINDS["size"] else a, b
        code = self.header.data + words(fields).data
        inputs = [(value.dtype, value.dims) for value in graph.sources]
        outputs = [(value.dtype, shape_or_open(graph, value)) for value in graph.results]
        return plain_program(Signature(inputs, outputs, guards), code)


def compile_flow(graph: Graph, has_own_memory: bool) -> Flow:
    """A device with memory of its own gets the inputs that a loop reads once, not in each step."""
    inputs, statements = schedule(graph)
    encoder = _Encoder(graph, inputs)
    looped = _reads(x for x in flattened(statements) if isinstance(x, Repeat))
    donated = {node.inputs[0] for node in graph.nodes if node.op is DONATED}
    for slot in inputs if has_own_memory else ():
        if slot in looped and slot.value not in donated:
            encoder.own(slot, slot.value)
    encoder.scope(statements, set())
    header = RECORDS["Flow"](
        slots=len(encoder.slots),
        variables=len(encoder.variables),
        blocks=len(encoder.blocks),
        commands=len(encoder.code),
    )
    return Flow(header, encoder.code, encoder.given, encoder.blocks, encoder.calls)


def _reads(statements: Iterable[Statement]) -> set[Slot]:
    slots: set[Slot] = set()
    for statement in flattened(list(statements)):
        if isinstance(statement, Call | Share):
            slots.update(
                (statement.inputs if isinstance(statement, Call) else statement.sources).values()
            )
    return slots


def _is_idle(statement: Statement) -> bool:
    """Whether nothing has asked for its results."""
    parts = list(flattened([statement]))
    return not any(
        part.outputs if isinstance(part, Call) else isinstance(part, Share) and part.sources
        for part in parts
    )


class _Encoder:
    def __init__(self, graph: Graph, inputs: Sequence[Slot]) -> None:
        self._graph, self.given = graph, given_sizes(graph)
        self.slots = {slot: number for number, slot in enumerate(inputs)}
        self.variables: dict[Variable, int] = {x: i for i, x in enumerate(self.given)}
        self.code: list[list[int]] = []
        self.blocks: list[Block] = []
        self.calls: dict[int, tuple[int, Block]] = {}
        self._block_numbers: dict[Hashable, int] = {}

    def scope(self, statements: Sequence[Statement], kept: set[Slot]) -> None:
        """Drops each slot after its last use, except those that are `kept` for later."""
        live = [statement for statement in statements if not _is_idle(statement)]
        needed_after = []
        for statement in reversed(live):
            needed_after.append(kept)
            kept = kept | _reads([statement])
        for statement, needed in zip(live, reversed(needed_after), strict=True):
            if isinstance(statement, Call):
                self._call(statement, needed)
            elif isinstance(statement, Share):
                self._share(statement.sources, needed)
            elif isinstance(statement, If):
                self._if(statement, needed)
            else:
                self._repeat(statement, needed)

    def own(self, slot: Slot, value: Value) -> None:
        """Copies the slot's tensor, unless nothing else refers to it."""
        skip, copy = self._emit("jump_if_sole", self._slot(slot)), Slot(value)
        block = make_block(self._graph, self.given, [value], [value], {})
        self._emit_call(block, [("input", self._slot(slot)), ("new_slot", self._slot(copy))])
        self._share({slot: copy}, set())
        skip[2] = len(self.code)

    def _call(self, call: Call, needed: set[Slot]) -> None:
        inputs, overwritten, outputs = dict(call.inputs), overwritten_inputs(call), []
        for position, (_, target) in enumerate(call.outputs):
            if isinstance(target, Output):
                outputs.append(("port", target.position))
            elif not isinstance(target, Slot):
                outputs.append(("variable", self._variable(target)))
            elif (value := overwritten.get(position)) is None:
                outputs.append(("new_slot", self._slot(target)))
            else:
                source, inputs[value] = inputs[value], target
                self._share({target: source}, needed | {*inputs.values()})
                self.own(target, value)
                outputs.append(("same_slot", self._slot(target)))
        counters = [("counter", self._variable(counter)) for counter in call.counters]
        block = make_block(
            self._graph,
            self.given,
            [*inputs, *call.counters],
            [x for x, _ in call.outputs],
            overwritten,
        )
        self._emit_call(
            block, [("input", self._slot(slot)) for slot in inputs.values()] + counters + outputs
        )
        targets = {target for _, target in call.outputs}
        self._drop((slot for slot in inputs.values() if slot not in targets), needed)

    def _emit_call(self, block: Block, ports: list[tuple[str, int]]) -> None:
        number = self._block_numbers.setdefault(block.structure(), len(self.blocks))
        self.blocks += [block] * (number == len(self.blocks))
        self.calls[len(self.code)] = number, block
        arguments = [("size", self._variable(name)) for name in block.sizes] + ports
        self._emit("call", number, len(arguments))
        for argument in arguments:
            self._emit(*argument)

    def _share(self, sources: dict[Slot, Slot], needed: set[Slot]) -> None:
        saved = {source: Slot(source.value) for source in sources.values() if source in sources}
        for source, copy in saved.items():
            self._emit("share", self._slot(copy), self._slot(source))
        for target, source in sources.items():
            self._emit("share", self._slot(target), self._slot(saved.get(source, source)))
        self._drop((saved.get(source, source) for source in sources.values()), needed)

    def _if(self, statement: If, needed: set[Slot]) -> None:
        jump = self._emit("jump_unless", self._variable(statement.predicate))
        used = _reads([statement])
        for statements in statement.if_true, statement.if_false:
            self._drop(sorted(used - _reads(statements), key=self._slot), needed)
            self.scope(statements, needed)
            ending, jump = jump, self._emit("jump") if statements is statement.if_true else jump
            ending[2] = len(self.code)

    def _repeat(self, repeat: Repeat, needed: set[Slot]) -> None:
        """The body sets its own slots anew in each step, but needs those from outside again."""
        written: set[object] = set()
        for statement in flattened(repeat.body):
            if isinstance(statement, Call):
                written.update(target for _, target in statement.outputs)
            elif isinstance(statement, Share):
                written.update(statement.sources)
        start, used = len(self.code), _reads([repeat])
        self.scope(repeat.body, {slot for slot in needed | used if slot not in written})
        if repeat.counter is not None:
            self._emit("count", *map(self._variable, (repeat.counter, repeat.predicate)))
        self._emit("jump_if", self._variable(repeat.predicate), start)
        self._drop(sorted(used, key=self._slot), needed)

    def _drop(self, slots: Iterable[Slot], needed: set[Slot]) -> None:
        for slot in dict.fromkeys(slots):
            if slot not in needed:
                self._emit("drop", self._slot(slot))

    def _emit(self, kind: str, a: int = 0, b: int = 0) -> list[int]:
        self.code.append([_KINDS[kind], a, b])
        return self.code[-1]

    def _slot(self, slot: Slot) -> int:
        return self.slots.setdefault(slot, len(self.slots))

    def _variable(self, variable: Variable) -> int:
        return self.variables.setdefault(variable, len(self.variables))
