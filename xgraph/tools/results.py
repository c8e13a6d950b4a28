"""What `bench` returns: figures to print, save, plot, and compare with an earlier run."""

from __future__ import annotations

import csv
import io
import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from xgraph.errors import Error
from xgraph.formats.storage import read_file
from xgraph.tools import display
from xgraph.tools.result import DEFAULTS, Result, Setting, describe, from_record
from xgraph.tools.roofline import RATE_HEADER
from xgraph.tools.saving import PathLike, save_text, to_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMAT = "xgraph-bench 1"


class Results(tuple[Result, ...]):
    """One `Result` for each case of a sweep."""

    __slots__ = ()

    @classmethod
    def load(cls, path: PathLike) -> Results:
        """Reads what `save` wrote as JSON."""
        data = bytes(read_file(Path(path)))
        try:
            document = json.loads(data)
            if document["format"] != _FORMAT:
                raise ValueError(f"its format is {document['format']!r:.40}")
            return cls(map(from_record, document["results"]))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise Error(f"{str(path)!r} is not the JSON of a benchmark: {cause}") from None

    def _setting_names(self) -> list[str]:
        return list(dict.fromkeys(key for result in self for key in result.settings))

    def save(self, path: PathLike) -> None:
        """Writes CSV if the name ends in .csv, and otherwise JSON."""
        save_text(path, self.to_csv() if Path(path).suffix.lower() == ".csv" else self.to_json())

    def to_json(self) -> str:
        return to_json({"format": _FORMAT, "results": [result.record() for result in self]})

    def to_csv(self) -> str:
        text, keys = io.StringIO(), self._setting_names()
        writer = csv.writer(text)
        for index, result in enumerate(self):
            record = result.record()
            del record["settings"]
            if not index:
                settings = [f"settings.{key}" if key in record else key for key in keys]
                writer.writerow(map(_csv_cell, [*settings, *record]))
            writer.writerow(map(_csv_cell, [*map(result.settings.get, keys), *record.values()]))
        return text.getvalue()

    def plot(
        self, path: PathLike | None = None, *, x: str | None = None, y: str = "gflops"
    ) -> Figure:
        """Draws the figure `y` against the setting `x`, by default that with the most values.

        Each combination of the other settings gets a line. Without `path`, pyplot can show it.
        """
        from xgraph.tools import plots

        return plots.sweep(self, path, x, y)

    def plot_roofline(self, path: PathLike | None = None) -> Figure:
        """Draws each case's GFLOP/s, and the limit on it, against its operations per byte."""
        from xgraph.tools import plots

        return plots.roofline(self, path)

    def compare(self, baseline: Results | PathLike, *, tolerance: float = 0.05) -> Changes:
        """Each case beside the one with the same settings in an earlier run.

        A change counts if the medians differ by more than `tolerance`, and the interquartile
        ranges do not overlap.
        """
        if not tolerance >= 0:
            raise Error(f"the tolerance must not be negative, but is {tolerance}")
        saved = baseline if isinstance(baseline, Results) else Results.load(baseline)
        old, new = _by_case(saved), _by_case(self)
        if old.keys().isdisjoint(new):
            theirs = describe(saved[0].settings) or "none" if saved else "nothing"
            raise Error(f"the baseline has no case with these settings; its first has {theirs}")
        return Changes(_change(old.get(key), new.get(key), tolerance) for key in new | old)

    def __repr__(self) -> str:
        keys = [key for key in self._setting_names() if key != "device"]
        rows = [
            [
                *("" if r.settings.get(key) is None else r.settings[key] for key in keys),
                r.device,
                display.duration(r.seconds),
                f"{r.spread:.1%}",
                *r.rate_cells(),
                *map(display.duration, (r.load_seconds, r.first_run_seconds, r.transfer_seconds)),
            ]
            for r in self
        ]
        header = ["device", ">median", ">spread", *RATE_HEADER, ">load", ">first run", ">transfers"]
        return display.table([*keys, *header], rows)


@attrs.frozen
class Change:
    settings: dict[str, Setting]
    #: "faster", "slower", "same", "new" or "missing".
    verdict: str
    #: The medians in seconds, and the later over the earlier.
    before: float | None
    after: float | None
    ratio: float | None


class Changes(tuple[Change, ...]):
    """What `Results.compare` returns."""

    __slots__ = ()

    @property
    def slower(self) -> list[Change]:
        return [change for change in self if change.verdict == "slower"]

    def __repr__(self) -> str:
        rows = [
            [
                describe(change.settings),
                *("" if s is None else display.duration(s) for s in (change.before, change.after)),
                "" if change.ratio is None else f"{change.ratio - 1:+.1%}",
                change.verdict,
            ]
            for change in self
        ]
        return display.table(("case", ">before", ">after", ">change", "verdict"), rows)


def _by_case(results: Results) -> dict[object, Result]:
    """Cases whose settings read alike, such as two arrays of one shape, go by their order."""
    cases: dict[object, Result] = {}
    seen: Counter[object] = Counter()
    for result in results:
        settings = frozenset(result.settings.items() - DEFAULTS.items())
        seen[settings] += 1
        cases[settings, seen[settings]] = result
    return cases


def _change(old: Result | None, new: Result | None, tolerance: float) -> Change:
    if new is None:
        assert old is not None
        return Change(old.settings, "missing", old.seconds, None, None)
    if old is None:
        return Change(new.settings, "new", None, new.seconds, None)

    def exceeds(slow: Result, fast: Result) -> bool:
        apart = slow.low_seconds > fast.high_seconds
        return apart and slow.seconds > fast.seconds * (1 + tolerance)

    verdict = "slower" if exceeds(new, old) else "faster" if exceeds(old, new) else "same"
    ratio = new.seconds / old.seconds if old.seconds else None
    return Change(new.settings, verdict, old.seconds, new.seconds, ratio)


def _csv_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(tuple("=+-@"))
    return f"'{value}" if is_formula else value
