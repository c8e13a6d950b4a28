"""What `bench` returns: figures to print, save, plot, and compare with an earlier run."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from xgraph.errors import Error
from xgraph.formats.storage import read_file
from xgraph.tools import display
from xgraph.tools.gate import Changes, changes
from xgraph.tools.ratios import RATIO_HEADER, Ratio
from xgraph.tools.result import Result, describe, from_record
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

    @property
    def ratios(self) -> list[Ratio]:
        """Those of every case, from `versus=` and `against=`."""
        return [ratio for result in self for ratio in result.ratios]

    def record(self) -> dict[str, object]:
        return {"format": _FORMAT, "results": [result.record() for result in self]}

    def to_json(self) -> str:
        return to_json(self.record())

    def to_csv(self) -> str:
        text, keys, records = io.StringIO(), self._setting_names(), list(map(_flat, self))
        figures = list(dict.fromkeys(name for record in records for name in record))
        header = [*(f"settings.{key}" if key in figures else key for key in keys), *figures]
        rows: list[Sequence[object]] = [
            [*map(result.settings.get, keys), *map(record.get, figures)]
            for result, record in zip(self, records, strict=True)
        ]
        csv.writer(text).writerows(map(_csv_cell, row) for row in [header, *rows] if rows)
        return text.getvalue()

    def plot(
        self, path: PathLike | None = None, *, x: str | None = None, y: str = "gflops"
    ) -> Figure:
        """Draws the figure `y` against the setting `x`, by default that with the most values.

        Each combination of the other settings gets a line, with its quartiles or, if `y` is
        "ratio", its intervals. Without `path`, pyplot can show it.
        """
        from xgraph.tools import plots

        return plots.sweep(self, path, x, y)

    def plot_roofline(self, path: PathLike | None = None) -> Figure:
        """Draws each case's GFLOP/s, and the limit on it, against its operations per byte."""
        from xgraph.tools import plots

        return plots.roofline(self, path)

    def compare(
        self,
        baseline: Results | PathLike,
        *,
        tolerance: float = 0.05,
        allow: str | Collection[str] = (),
    ) -> Changes:
        """Each case beside the one with the same settings in an earlier run.

        A change counts if the medians differ by more than `tolerance`, and the interquartile
        ranges do not overlap. `allow` lets another "device" or "graph", or a "missing" case, pass.
        """
        saved = baseline if isinstance(baseline, Results) else Results.load(baseline)
        return changes(saved, self, tolerance, [allow] if isinstance(allow, str) else allow)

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
        return "\n\n".join([display.table([*keys, *header], rows), *self._ratio_tables()])

    def _ratio_tables(self) -> list[str]:
        """The ratios, and then the steps behind each that is a change."""
        pairs = [(describe(r.settings) or "xgraph", ratio) for r in self for ratio in r.ratios]
        rows = [[case, *ratio.cells()] for case, ratio in pairs]
        return [display.table(("case", *RATIO_HEADER), rows)] * bool(rows) + [
            f"Why {case} is {x.verdict} than {display.printable(x.baseline)}:\n{x.explanation()}"
            for case, x in pairs
            if x.steps and x.verdict != "same"
        ]


def _flat(result: Result) -> dict[str, object]:
    """Its figures, with three for each ratio."""
    record = {k: v for k, v in result.record().items() if k not in ("settings", "ratios")}
    for ratio in result.ratios:
        for name in "ratio", "low", "high":
            record[f"{name} to {ratio.baseline}"] = getattr(ratio, name)
    return record


def _csv_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(tuple("=+-@"))
    return f"'{value}" if is_formula else value
