"""Prints comparisons as Markdown tables, and saves them as JSON."""

import json
import math
import os
import platform
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.measure import Comparison, Measurement

_MIB = 2**20
_PER_SECOND = {"ms": 1e3, "us": 1e6}


def print_times(
    title: str, comparisons: Sequence[Comparison], unit: str = "ms", digits: int = 2
) -> None:
    def describe(measurement: Measurement) -> str:
        assert measurement.time is not None
        time = f"{measurement.time * _PER_SECOND[unit]:.{digits}f}"
        return time if measurement.comparable else f"({time})"

    rows = _with_speedups(_rows(comparisons, describe), comparisons, "fastest peer / xgraph")
    statistic = " or ".join({m.statistic for c in comparisons for m in c.by_engine.values()})
    print_table(f"{title}: {statistic} time, {unit}", rows)
    if not all(m.comparable for c in comparisons for m in c.by_engine.values()):
        print("\nIn brackets, and not in the ratio: engines with other work or other settings.")


def print_rates(title: str, comparisons: Sequence[Comparison]) -> None:
    rows = _rows(comparisons, lambda m: f"{1 / m.time:,.1f}" if m.time else "-")
    print_table(title, _with_speedups(rows, comparisons, "xgraph / fastest peer"))


def print_geometric_means(comparisons: Sequence[Comparison]) -> None:
    for threads in sorted({c.threads for c in comparisons if c.speedup}):
        ratios = [c.speedup for c in comparisons if c.threads == threads and c.speedup]
        if len(ratios) > 1:
            print(
                f"\nthreads={threads}: geometric mean {statistics.geometric_mean(ratios):.2f}x"
                f" over {len(ratios)} rows, lowest {min(ratios):.2f}x"
            )


def print_errors(comparisons: Sequence[Comparison], against: str) -> None:
    rows = _rows(comparisons, lambda m: f"{m.error:.2e}")
    print_table(f"Relative error (by norm) against {against}", rows)


def print_openings(comparisons: Sequence[Comparison]) -> None:
    def describe(m: Measurement) -> str:
        loading, first, *later = m.opening_seconds
        return f"{loading:.2f} + {first:.2f} + {sum(later):.2f}"

    title = "Before the timed requests, seconds: loading + the first request + the other shapes"
    print_table(title, _rows(comparisons, describe))


def print_memory(comparisons: Sequence[Comparison]) -> None:
    def describe(m: Measurement) -> str:
        return f"{m.peak_bytes / _MIB:.0f} ({(m.peak_bytes - m.import_bytes) / _MIB:.0f})"

    title = "Peak resident memory, MiB (in brackets: the part added after imports)"
    print_table(title, _rows(comparisons, describe))


def print_table(title: str, rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    print(f"\n{title}\n")
    for name, *figures in [rows[0], rule, *rows[1:]]:
        cells = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
        print(f"| {' | '.join(cells)} |", flush=True)


def finish(comparisons: Sequence[Comparison], path: Path | None, **facts: Any) -> int:
    """Prints the failures and the machine, saves the JSON, and returns the exit status."""
    failures = [
        f"\n{engine} failed on {comparison.name}, threads={comparison.threads}: {m.failure}"
        for comparison in comparisons
        for engine, m in comparison.by_engine.items()
        if m.failure
    ]
    print(*failures, f"\n{_cpu_name()}, {os.cpu_count()} logical cores", sep="\n")
    if path:
        results = [
            {
                "name": comparison.name,
                "threads": comparison.threads,
                "speedup": comparison.speedup,
                "engines": {name: _to_json(m) for name, m in comparison.by_engine.items()},
            }
            for comparison in comparisons
        ]
        document = {"cpu": _cpu_name(), "cores": os.cpu_count(), **facts, "results": results}
        path.write_text(json.dumps(document, indent=1) + "\n")
    return int(bool(failures))


def _to_json(measurement: Measurement) -> dict[str, Any]:
    fields = {f"{measurement.statistic}_seconds": measurement.time, **asdict(measurement)}
    if measurement.error is not None and not math.isfinite(measurement.error):
        fields["error"] = None  # JSON has no NaN or infinity.
    return fields


def _rows(
    comparisons: Sequence[Comparison], describe: Callable[[Measurement], str]
) -> list[list[str]]:
    """Returns a header, then a row for each comparison with a column for each engine."""

    def cell(measurement: Measurement | None) -> str:
        if measurement is None:
            return "-"
        return "failed" if measurement.failure else describe(measurement)

    engines = list(dict.fromkeys(name for c in comparisons for name in c.by_engine))
    return [["workload", "threads", *engines]] + [
        [c.name, str(c.threads), *(cell(c.by_engine.get(name)) for name in engines)]
        for c in comparisons
    ]


def _with_speedups(
    rows: list[list[str]], comparisons: Sequence[Comparison], heading: str
) -> list[list[str]]:
    if not any(comparison.speedup for comparison in comparisons):
        return rows
    ratios = (f"{c.speedup:.2f}x" if c.speedup else "-" for c in comparisons)
    return [[*row, cell] for row, cell in zip(rows, [heading, *ratios], strict=True)]


def _cpu_name() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else platform.machine()
