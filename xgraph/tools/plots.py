"""Draws benchmark results with Matplotlib."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from xgraph.errors import Error
from xgraph.formats.storage import write_file
from xgraph.tools.display import printable
from xgraph.tools.result import Result, describe
from xgraph.tools.saving import PathLike

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError:
    raise Error("plots need Matplotlib: pip install 'xgraph-sdk[plot]'") from None

_AXIS_LABELS = {
    "gflops": "GFLOP/s",
    "gbps": "GB/s",
    "roofline_share": "share of the roofline",
    "seconds": "seconds a run",
    "load_seconds": "seconds to load",
    "first_run_seconds": "seconds for the first run",
    "transfer_seconds": "seconds of transfers",
}


def sweep(results: Sequence[Result], path: PathLike | None, x: str | None, y: str) -> Figure:
    if y not in _AXIS_LABELS:
        raise Error(f"y must be one of {', '.join(_AXIS_LABELS)}, not {y!r}")
    x, lines = _lines(results, x)
    numeric = all(type(result.settings.get(x)) in (int, float) for result in results)
    with _canvas(path) as (figure, axes):
        handles = []
        for members in lines.values():
            points: list[tuple[Any, float]] = [(r.settings.get(x), getattr(r, y)) for r in members]
            points = sorted(points) if numeric else [(printable(str(a)), b) for a, b in points]
            handles += axes.plot(*zip(*points, strict=True), "o-" if numeric else "o")
        low, high = axes.dataLim.intervalx
        if numeric and low > 0 and high / low > 10:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:.10g}")
        axes.set(xlabel=printable(x), ylabel=_AXIS_LABELS[y], ylim=(0, axes.get_ylim()[1]))
        if len(lines) > 1:
            axes.legend(handles, list(lines))
    return figure


def roofline(results: Sequence[Result], path: PathLike | None) -> Figure:
    """The bandwidth depends on the cache that a case fits in, so each has a roof of its own."""
    results = [result for result in results if result.flops and result.bytes]
    with _canvas(path) as (figure, axes):
        handles, labels = [], []
        for label, members in _lines(results, None)[1].items():
            members.sort(key=lambda result: result.flops / result.bytes)
            intensities = [result.flops / result.bytes for result in members]
            handles += axes.plot(intensities, [result.gflops for result in members], "o")
            limits = [result.flops / result.ideal_seconds / 1e9 for result in members]
            handles += axes.plot(intensities, limits, "_--", color=handles[-1].get_color())
            labels += [label or "measured", "its roofline"]
        axes.loglog(base=2)
        axes.set(xlabel="operations a byte", ylabel="GFLOP/s")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter("{x:g}")
        axes.legend(handles, labels)
    return figure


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

        figure = (pyplot.figure if path is None else Figure)(layout="constrained")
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
