"""Compares a benchmark with an earlier run, and decides whether it passes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import attrs

from xgraph.errors import Error
from xgraph.tools import display
from xgraph.tools.result import DEFAULTS, Result, Setting, describe

#: What fails the gate beside a slower case, unless it is allowed.
ALLOWANCES = "device", "graph", "missing"
#: Two versions may count the work of one graph this far apart, as they fuse it differently.
_RECOUNTED = 0.1


@attrs.frozen
class Mismatch:
    """A way in which two runs did not measure the same thing."""

    #: One of `ALLOWANCES`, or "version".
    kind: str
    text: str
    fails: bool


@attrs.frozen
class Change:
    """How one case compares with the same case in an earlier run."""

    settings: dict[str, Setting]
    #: "faster", "slower", "same", "new" or "missing".
    verdict: str
    #: The medians in seconds, and the later over the earlier.
    before: float | None
    after: float | None
    ratio: float | None
    mismatches: tuple[Mismatch, ...] = ()

    @property
    def fails(self) -> bool:
        return self.verdict == "slower" or any(x.fails for x in self.mismatches)


class Changes(tuple[Change, ...]):
    """What `Results.compare` returns."""

    __slots__ = ()

    @property
    def slower(self) -> list[Change]:
        """The cases that have become slower."""
        return [change for change in self if change.verdict == "slower"]

    @property
    def passed(self) -> bool:
        """Whether no case is slower or missing, and every comparison means something."""
        return not any(change.fails for change in self)

    def record(self) -> dict[str, object]:
        changes = [attrs.asdict(change) | {"fails": change.fails} for change in self]
        return {"passed": self.passed, "changes": changes}

    def __repr__(self) -> str:
        rows = [
            [
                describe(change.settings),
                *("" if s is None else display.duration(s) for s in (change.before, change.after)),
                "" if change.ratio is None else f"{change.ratio - 1:+.1%}",
                change.verdict,
                "FAILS" * change.fails,
            ]
            for change in self
        ]
        lines = [display.table(("case", ">before", ">after", ">change", "verdict", "gate"), rows)]
        for found, count in Counter(x for change in self for x in change.mismatches).items():
            advice = f"; that fails unless {found.kind!r} is allowed" * found.fails
            cases = f"{count} case{'s' * (count > 1)}"
            lines.append(display.printable(f"In {cases}, {found.text}{advice}."))
        return "\n".join([*lines, "The gate passes." if self.passed else "The gate fails."])


def changes(
    saved: Sequence[Result], results: Sequence[Result], tolerance: float, allow: Collection[str]
) -> Changes:
    if not tolerance >= 0:
        raise Error(f"the tolerance must not be negative, but is {tolerance}")
    if unknown := [kind for kind in allow if kind not in ALLOWANCES]:
        raise Error(f"allow takes {', '.join(map(repr, ALLOWANCES))}, not {unknown[0]!r:.40}")
    old, new = _by_case(saved), _by_case(results)
    if old.keys().isdisjoint(new):
        theirs = describe(saved[0].settings) or "none" if saved else "nothing"
        raise Error(f"the baseline has no case with these settings; its first has {theirs}")
    return Changes(_change(old.get(key), new.get(key), tolerance, allow) for key in new | old)


def _by_case(results: Sequence[Result]) -> dict[object, Result]:
    """Cases whose settings read alike, such as two arrays of one shape, go by their order."""
    cases: dict[object, Result] = {}
    seen: Counter[object] = Counter()
    for result in results:
        settings = frozenset(result.settings.items() - DEFAULTS.items())
        seen[settings] += 1
        cases[settings, seen[settings]] = result
    return cases


def _change(
    old: Result | None, new: Result | None, tolerance: float, allow: Collection[str]
) -> Change:
    if new is None:
        assert old is not None
        gone = Mismatch("missing", "only the baseline has a time", "missing" not in allow)
        return Change(old.settings, "missing", old.seconds, None, None, (gone,))
    if old is None:
        return Change(new.settings, "new", None, new.seconds, None)

    def exceeds(slow: Result, fast: Result) -> bool:
        apart = slow.low_seconds > fast.high_seconds
        return apart and slow.seconds > fast.seconds * (1 + tolerance)

    verdict = "slower" if exceeds(new, old) else "faster" if exceeds(old, new) else "same"
    ratio = new.seconds / old.seconds if old.seconds else None
    found = (attrs.evolve(x, fails=x.fails and x.kind not in allow) for x in _mismatches(old, new))
    return Change(new.settings, verdict, old.seconds, new.seconds, ratio, tuple(found))


def _mismatches(old: Result, new: Result) -> Iterator[Mismatch]:
    def differ(before: str, after: str) -> bool:
        return bool(before and after and before != after)

    for before, after in (old.device, new.device), (old.hardware, new.hardware):
        if differ(before, after):
            yield Mismatch("device", f"the baseline ran on {before}, and this on {after}", True)
    if differ(old.version, new.version):
        yield Mismatch("version", f"xgraph was {old.version}, and is {new.version}", False)
    if differ(old.shapes, new.shapes):
        yield Mismatch("graph", f"the input shapes were {old.shapes}, and are {new.shapes}", True)
    if not (old.digest and new.digest):
        yield Mismatch("version", "a run recorded neither its graph nor its processor", False)
    if old.digest and old.digest == new.digest:
        return
    # Other weights change the digest but not the work. Without one, only the work can tell.
    slack = 0 if differ(old.digest, new.digest) else _RECOUNTED
    if not math.isclose(old.flops, new.flops, rel_tol=slack):
        before, after = display.operations(old.flops), display.operations(new.flops)
        yield Mismatch("graph", f"the graph differs: its work was {before}, and is {after}", True)
    elif not slack:
        yield Mismatch("graph", "the graph's digest differs, but its work is the same", False)
