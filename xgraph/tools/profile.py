"""What a session does for one set of inputs, step by step, and how long each step takes."""

from __future__ import annotations

import itertools
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from xgraph.errors import Error
from xgraph.formats.text.labels import labels
from xgraph.formats.text.writer import shape_text
from xgraph.ops.method import integer
from xgraph.runtime.backend import Roofline, Step
from xgraph.tools import display
from xgraph.tools.roofline import RATE_HEADER, Timing, limits_text, step_timings, timing
from xgraph.tools.saving import PathLike, save_text, to_json

if TYPE_CHECKING:
    from xgraph.runtime.session import Session
    from xgraph.runtime.state import State

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.25, 3, 200
_NODES_SHOWN, _NAMES_SHOWN = 12, 6
_STEP_HEADER = "result", "kernel", "nodes"
#: These columns are left out where they would be empty.
_OPTIONAL_HEADER = "names", "lines"


@attrs.frozen
class PlanStep:
    """One step of a plan: a kernel, and the nodes that it computes."""

    kernel: str
    #: The nodes of the user's graph that it computes, as "op:line" in the graph's text form.
    nodes: tuple[str, ...]
    #: Those nodes' names, and the files and lines of the code that made them.
    names: tuple[str, ...]
    lines: tuple[str, ...]
    #: Its nodes' scopes, each with an estimate of its share of the work.
    scopes: dict[str, float] = attrs.field(hash=False)
    #: The dtype and shape of its result.
    result: str
    flops: int
    bytes: int
    #: What `Session(force=...)` takes for it, by key. The first of each is in use.
    alternatives: dict[str, tuple[str, ...]] = attrs.field(hash=False)

    def cells(self) -> dict[str, str]:
        lines = [os.path.basename(line) for line in self.lines]
        nodes = display.listed(self.nodes, _NODES_SHOWN)
        names = display.listed(
            self.names or [f"{scope}/" for scope in self.scopes if scope], _NAMES_SHOWN
        )
        cells = self.result, self.kernel, nodes, names, display.listed(lines, _NAMES_SHOWN)
        return dict(zip(_STEP_HEADER + _OPTIONAL_HEADER, cells, strict=True))


@attrs.frozen(repr=False)
class Plan:
    """The steps that a session runs, in order."""

    device: str
    steps: tuple[PlanStep, ...]
    #: The bytes that hold intermediate values.
    arena_size: int

    def to_json(self) -> str:
        return to_json(attrs.asdict(self))

    def __repr__(self) -> str:
        header, cells = self.columns()
        rows = [
            (index, display.operations(step.flops), display.size(step.bytes), *cells[index])
            for index, step in enumerate(self.steps)
        ]
        body = display.table((">step", ">work", ">traffic", *header), rows)
        return f"{body}\n{self.summary()}"

    def columns(self) -> tuple[list[str], list[list[str]]]:
        """The headings that describe steps, and each step's cells."""
        rows = [step.cells() for step in self.steps]
        header = [*_STEP_HEADER, *(x for x in _OPTIONAL_HEADER if any(row[x] for row in rows))]
        return header, [[row[heading] for heading in header] for row in rows]

    def summary(self) -> str:
        arena = display.size(self.arena_size)
        return f"{len(self.steps)} steps on {display.printable(self.device)}, arena {arena}"


@attrs.frozen(kw_only=True)
class TimedStep(Timing):
    """One step of a profile, with its median time."""

    #: These are as in `PlanStep`.
    kernel: str
    nodes: tuple[str, ...]
    names: tuple[str, ...]
    lines: tuple[str, ...]
    scopes: dict[str, float] = attrs.field(hash=False)
    result: str
    alternatives: dict[str, tuple[str, ...]] = attrs.field(hash=False)


class ScopeTimes(dict[str, float]):
    """Seconds by scope. Nodes outside any scope are under the empty string."""

    def table(self, top: int | None = None) -> str:
        total = sum(self.values())
        rows = [*[(scope or "(none)", time) for scope, time in self.items()][:top], ("all", total)]
        cells = [(name, display.duration(x), f"{x / (total or 1):.1%}") for name, x in rows]
        return display.table(("scope", ">time", ">share"), cells)

    def __repr__(self) -> str:
        return self.table()


@attrs.frozen(repr=False)
class Profile:
    """The median time of each step of a plan."""

    plan: Plan
    steps: tuple[TimedStep, ...]
    total: Timing
    limits: Roofline

    def table(self, top: int | None = None) -> str:
        """Every step in order, or the `top` slowest."""
        order = list(range(len(self.steps)))
        if top is not None:
            order = sorted(order, key=lambda index: -self.steps[index].seconds)[:top]

        def cells(timed: Timing) -> list[str]:
            share = timed.seconds / (self.total.seconds or 1)
            return [display.duration(timed.seconds), f"{share:.1%}", *timed.rate_cells()]

        header, described = self.plan.columns()
        rows = [(i, *cells(self.steps[i]), *described[i]) for i in order]
        body = display.table(
            (">step", ">time", ">share", *RATE_HEADER, *header),
            [*rows, ("all", *cells(self.total), *[""] * len(header))],
        )
        return f"{body}\n{limits_text(self.limits)}\n{self.plan.summary()}"

    def by_scope(self, depth: int | None = None) -> ScopeTimes:
        """The seconds in each scope, the longest first. They add up to the total.

        With `depth=n`, scopes are cut to their first n parts before the times are summed. A step
        that fuses nodes of several scopes is shared among them by their arithmetic.
        """
        if depth is not None and integer(depth, "by_scope: depth") < 1:
            raise Error(f"by_scope: depth must be at least 1, not {depth}")
        seconds: dict[str, float] = defaultdict(float)
        for step in self.steps:
            for scope, share in (step.scopes or {"": 1}).items():
                seconds["/".join(scope.split("/")[:depth])] += share * step.seconds
        return ScopeTimes(sorted(seconds.items(), key=lambda item: -item[1]))

    def to_json(self) -> str:
        steps = [step.record() for step in self.steps]
        plan = {"device": self.plan.device, "arena_size": self.plan.arena_size}
        return to_json(
            plan | {"limits": self.limits._asdict(), "total": self.total.record(), "steps": steps}
        )

    def save_trace(self, path: PathLike) -> None:
        """Writes the steps end to end in the Trace Event format, which Perfetto opens."""
        track = {"pid": 1, "tid": 1}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "args": {"name": self.plan.device}, **track}
        ]
        # Whole nanoseconds, or rounding would make neighbours overlap.
        lengths = [round(step.seconds * 1e9) for step in self.steps]
        starts = itertools.accumulate(lengths, initial=0)
        for step, start, length in zip(self.steps, starts, lengths, strict=False):
            span = {"ts": start / 1e3, "dur": length / 1e3}
            events.append({"ph": "X", "name": step.kernel, "args": step.record(), **span, **track})
        save_text(path, to_json({"traceEvents": events, "displayTimeUnit": "ns"}))

    def __repr__(self) -> str:
        return self.table()


def plan(session: Session, inputs: Mapping[str, Any], state: State | None) -> Plan:
    executable = session.prepare(inputs, state=state)[0]
    return plan_of(session, executable.steps(), executable.arena_size)


def profile(session: Session, inputs: Mapping[str, Any], state: State | None) -> Profile:
    executable, arrays, outputs = session.prepare(inputs, state=state)
    executable.run(arrays, outputs)
    session.backend.wake()
    runs: list[Sequence[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and time.perf_counter() < deadline):
        runs.append(executable.time_steps(arrays, outputs))
    medians = np.median(runs, axis=0).tolist()
    steps = executable.steps()
    described = plan_of(session, steps, executable.arena_size)
    roofline = session.backend.roofline()
    timed = tuple(
        TimedStep(**attrs.asdict(measured) | attrs.asdict(shown, recurse=False))
        for measured, shown in zip(
            step_timings(medians, steps, roofline), described.steps, strict=True
        )
    )
    return Profile(described, timed, timing(sum(medians), steps, roofline), roofline)


def plan_of(session: Session, steps: Sequence[Step], arena_size: int) -> Plan:
    names = labels(session.graph)
    position = {value: index for index, value in enumerate(names)}
    survivors = [list(step.nodes) for step in steps]
    claimed = set(itertools.chain.from_iterable(survivors))
    described = []
    for step, nodes in zip(steps, survivors, strict=True):
        # What no step computes was folded into its first reader, or is a view that this reads.
        for node in nodes:
            absorbed = [x for x in dict.fromkeys(node.inputs) if x.inputs and x not in claimed]
            claimed.update(absorbed)
            nodes += [x for x in absorbed if x.owner is not None]
        ids = tuple(names[node] for node in sorted(set(nodes), key=position.__getitem__))
        result = "" if step.result is None else shape_text(step.result)
        given = tuple(dict.fromkeys(label.name for label in ids if label.name))
        lines = tuple(dict.fromkeys(label.place for label in ids if label.place))
        about = ids, given, lines, dict(step.scopes), result
        offers = {f"{x.kind}@{names[x.nodes[0]]}": x.names for x in step.choices if x.names[1:]}
        described.append(PlanStep(step.kernel, *about, step.flops, step.bytes, offers))
    return Plan(session.backend.description, tuple(described), arena_size)
