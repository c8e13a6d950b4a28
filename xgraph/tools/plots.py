"""Draws benchmark results with Matplotlib."""

from __future__ import annotations

import contextlib
import io
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from xgraph.errors import Error
from xgraph.formats.storage import write_file
from xgraph.tools.display import printable
from xgraph.tools.result import Result, describe
from xgraph.tools.saving import PathLike

try:
    import matplotlib
    from matplotlib import ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
except ImportError:
    raise Error("plots need Matplotlib: pip install 'xgraph-sdk[plot]'") from None

_AXIS_LABELS = {
    "gflops": "GFLOP/s",
    "gbps": "GB/s",
    "roofline_share": "share of the roofline",
    "seconds": "time of a run",
    "load_seconds": "time to load",
    "first_run_seconds": "time of the first run",
    "transfer_seconds": "time of transfers",
    "ratio": "time over the baseline's",
}
#: The figures that fall as a run's time grows.
_RATES = "gflops", "gbps", "roofline_share"
#: Ten colours repeat, and then the marker tells lines apart.
_MARKERS = "os^Dv"
#: In inches: a figure without a legend, and what a legend's row and its characters add.
_WIDTH, _HEIGHT, _ROW, _CHARACTER = 6.4, 4.4, 0.2, 0.075
#: What fits along the horizontal axis, and the narrowest label that is wrapped and not slanted.
_AXIS_CHARACTERS, _FEWEST_WRAPPED = 60, 15


class _Mark(NamedTuple):
    x: Any
    y: float
    low: float
    high: float


def sweep(results: Sequence[Result], path: PathLike | None, x: str | None, y: str) -> Figure:
    if y not in _AXIS_LABELS:
        raise Error(f"y must be one of {', '.join(_AXIS_LABELS)}, not {y!r}")
    if y == "ratio" and not (results := [result for result in results if result.ratios]):
        raise Error("there are no ratios to plot; pass versus= or against= to bench")
    x, members = _lines(results, x)
    lines: dict[str, list[_Mark]] = {}
    for label, cases in members.items():
        for case in cases:
            for suffix, figures in _figures(case, y).items():
                line = lines.setdefault(f"{label} {suffix}".strip(), [])
                line.append(_Mark(case.settings.get(x) if x else case.device, *figures))
    numeric = all(type(result.settings.get(x)) in (int, float) for result in results)
    with _canvas(path) as (figure, axes):
        handles = (_curves if numeric else _categories)(axes, list(lines.values()))
        axes.set(xlabel=printable(x), ylabel=_AXIS_LABELS[y])
        low, high = axes.dataLim.intervaly
        if y == "ratio":
            axes.axhline(1, color="black", linewidth=0.8)
        if low > 0 and high / low > (4 if y == "ratio" else 100):
            axes.set_yscale("log", base=2 if y == "ratio" else 10)
            axes.yaxis.set_major_formatter("{x:g}")
        elif y != "ratio":
            axes.set_ylim(0, high * 1.05 or 1)
        if y.endswith("seconds"):
            axes.yaxis.set_major_formatter(ticker.EngFormatter("s"))
        elif y == "roofline_share":
            axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        if y in (*_RATES, "seconds", "ratio"):
            _title(axes, "99% intervals" if y == "ratio" else "Medians and quartiles")
        if len(lines) > 1 or y == "ratio":
            _legend(figure, handles, list(lines))
    return figure


def _figures(result: Result, y: str) -> dict[str, tuple[float, float, float]]:
    """The figure with the ends of its spread, by what that adds to a line's label."""
    if y == "ratio":
        return {f"over {printable(x.baseline)}": (x.ratio, x.low, x.high) for x in result.ratios}
    times = result.low_seconds, result.high_seconds
    low, high = sorted(getattr(attrs.evolve(result, seconds=time), y) for time in times)
    return {"": (getattr(result, y), low, high)}


def _curves(axes: Axes, lines: Sequence[Sequence[_Mark]]) -> list[Line2D]:
    handles = []
    for index, marks in enumerate(map(sorted, lines)):
        handles.append(line := _draw(axes, index, marks, "-"))
        x, _, low, high = zip(*marks, strict=True)
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    first, last = axes.dataLim.intervalx
    if first > 0 and last / first > 10:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.10g}")
    elif all(type(mark.x) is int for marks in lines for mark in marks):
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    return handles


def _categories(axes: Axes, lines: Sequence[Sequence[_Mark]]) -> list[Line2D]:
    """The lines' marks stand side by side, so that none hides another."""
    names = list(dict.fromkeys(str(mark.x) for marks in lines for mark in marks))
    handles = []
    for index, marks in enumerate(lines):
        shift = 0.5 * ((index + 0.5) / len(lines) - 0.5)
        placed = [mark._replace(x=names.index(str(mark.x)) + shift) for mark in marks]
        handles.append(_draw(axes, index, placed, ""))
    room = _AXIS_CHARACTERS // len(names)
    crowded = max(map(len, names)) > room < _FEWEST_WRAPPED
    ticks = [printable(x) if crowded else textwrap.fill(printable(x), max(room, 1)) for x in names]
    slant: Any = {"rotation": 35, "horizontalalignment": "right"} if crowded else {}
    axes.set_xticks(range(len(names)), ticks, **slant)
    axes.set_xlim(-0.5, len(names) - 0.5)
    return handles


def _draw(axes: Axes, index: int, marks: Sequence[_Mark], style: str) -> Line2D:
    x, y, low, high = zip(*marks, strict=True)
    marker = _MARKERS[index // 10 % len(_MARKERS)]
    (line,) = axes.plot(x, y, marker + style, color=f"C{index}", markersize=4, linewidth=1.2)
    axes.vlines(x, low, high, color=line.get_color(), linewidth=1.2)
    return line


def roofline(results: Sequence[Result], path: PathLike | None) -> Figure:
    """The bandwidth depends on where a case's data lies, so each has a roof of its own."""
    results = [result for result in results if result.flops and result.bytes]
    with _canvas(path) as (figure, axes):
        handles, lines = [], _lines(results, None)[1]
        for index, members in enumerate(lines.values()):
            members.sort(key=lambda result: result.flops / result.bytes)
            marks = [_Mark(x.flops / x.bytes, *_figures(x, "gflops")[""]) for x in members]
            handles.append(line := _draw(axes, index, marks, ""))
            limits = [result.flops / result.ideal_seconds / 1e9 for result in members]
            axes.plot([mark.x for mark in marks], limits, "_--", color=line.get_color(), alpha=0.6)
        axes.loglog(base=2)
        axes.set(xlabel="operations a byte", ylabel="GFLOP/s")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter("{x:g}")
        _title(axes, "Medians and quartiles")
        roof = Line2D([], [], color="grey", marker="_", linestyle="--")
        _legend(figure, [*handles, roof], [*(x or "measured" for x in lines), "roofline"])
    return figure


def _title(axes: Axes, text: str) -> None:
    axes.set_title(text, loc="right", fontsize="small", color="dimgrey")


def _legend(figure: Figure, handles: Sequence[Line2D], labels: Sequence[str]) -> None:
    """It stands beside the axes, in a figure that grows to hold it."""
    labels = [textwrap.fill(label, 48) for label in labels]
    rows = [row for label in labels for row in label.split("\n")]
    width = _WIDTH + 0.6 + _CHARACTER * max(map(len, rows))
    figure.set_size_inches(width, max(_HEIGHT, _ROW * len(rows) + 0.8))
    place: Any = {"loc": "upper left", "bbox_to_anchor": (1.01, 1)}
    figure.axes[0].legend(handles, labels, frameon=False, fontsize="small", **place)


def _lines(results: Sequence[Result], x: str | None) -> tuple[str, dict[str, list[Result]]]:
    """The setting on the horizontal axis, and the results by the other settings that vary."""
    if not results:
        raise Error("there is nothing to plot")
    keys = dict.fromkeys(key for result in results for key in result.settings)
    counts = {key: len({result.settings.get(key) for result in results}) for key in keys}
    if x is None:
        x = max(counts, key=counts.__getitem__, default="")
    elif x not in counts:
        raise Error(f"x must be one of the settings {list(counts)}, not {x!r}")
    lines: dict[str, list[Result]] = {}
    for result in results:
        others = {key: value for key, value in result.settings.items() if counts[key] > 1}
        others.pop(x, None)
        lines.setdefault(describe(others), []).append(result)
    return x, lines


@contextlib.contextmanager
def _canvas(path: PathLike | None) -> Iterator[tuple[Figure, Axes]]:
    # A name with dollar signs in it is not a formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        if path is None:
            from matplotlib import pyplot

        figure = (pyplot.figure if path is None else Figure)(
            figsize=(_WIDTH, _HEIGHT), layout="constrained"
        )
        axes = figure.add_subplot()
        axes.grid(alpha=0.3)
        yield figure, axes
        if path is not None:
            image = io.BytesIO()
            try:
                figure.savefig(image, format=Path(path).suffix[1:] or "png", dpi=150)
            except ValueError as error:
                raise Error(f"cannot save {str(path)!r}: {error}") from None
            write_file(Path(path), [image.getvalue()])
