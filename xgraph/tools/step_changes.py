"""Finds which steps of two plans do the same work, although they may be fused differently."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from xgraph.formats.text.labels import labels
from xgraph.graph import Graph
from xgraph.tools.difference.matching import Matching
from xgraph.tools.profile import Plan, PlanStep
from xgraph.tools.ratios import StepChange


class TimedPlan(NamedTuple):
    graph: Graph
    plan: Plan
    seconds: Sequence[float]


def step_changes(case: TimedPlan, baseline: TimedPlan) -> list[StepChange]:
    """Steps that share a node, on either side, are compared as one. The largest change is first."""
    ours, theirs = labels(case.graph), labels(baseline.graph)
    pairs = Matching(baseline.graph, case.graph, {}).forward
    twins: dict[str, Hashable] = {theirs[old]: (0, ours[new]) for old, new in pairs.items()}
    leaders: dict[Hashable, Hashable] = {}

    def leader(key: Hashable) -> Hashable:
        while leaders.setdefault(key, key) != key:
            key = leaders[key]
        return key

    members = []
    for side, timed in enumerate((case, baseline)):
        for step, seconds in zip(timed.plan.steps, timed.seconds, strict=True):
            keys = [twins.get(x, (1, x)) if side else (0, x) for x in step.nodes] or [step.kernel]
            for key in keys:
                leaders[leader(key)] = leader(keys[0])
            members.append((keys[0], side, step, seconds))
    groups: dict[Hashable, tuple[list[tuple[PlanStep, float]], ...]] = {}
    for key, side, step, seconds in members:
        groups.setdefault(leader(key), ([], []))[side].append((step, seconds))
    changes = [
        StepChange(
            dict.fromkeys(node for step, _ in new or old for node in step.nodes),
            [step.kernel for step, _ in new],
            [step.kernel for step, _ in old],
            sum(seconds for _, seconds in new),
            sum(seconds for _, seconds in old),
        )
        for new, old in groups.values()
    ]
    return sorted(changes, key=lambda change: -abs(change.added_seconds))
