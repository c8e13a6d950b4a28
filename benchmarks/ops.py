"""Times every op alone, beside the peers that have it."""

import re
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks import report
from benchmarks.case import ENGINES
from benchmarks.engines import Settings
from benchmarks.measure import Bench
from benchmarks.op_cases import all_cases
from benchmarks.options import Parser, log

_TURN_SECONDS = 0.003
_WORST_ROWS = 15


def main() -> int:
    parser = Parser("ops", __doc__, ENGINES, rounds=3)
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="time only the rows whose names match one of these regular expressions",
    )
    parser.add_argument(
        "--called", action="store_true", help="time whole calls instead of runs on bound buffers"
    )
    parser.add_isa()
    arguments = parser.parse()
    try:
        pattern = re.compile("|".join(arguments.patterns))
    except re.error as error:
        parser.error(f"bad pattern: {error}")
    cases = [case for case in all_cases() if pattern.search(case.name)]
    if not cases:
        parser.error(f"no row's name matches {pattern.pattern!r}")

    comparisons = []
    bench = Bench(arguments.engines, arguments.rounds, _TURN_SECONDS)
    with closing(bench), tempfile.TemporaryDirectory() as folder:
        for count, case in enumerate(cases):
            if count % 20 == 0:
                log.info("Timing row %d of %d", count + 1, len(cases))
            workload = case.workload(Path(folder))
            for threads in arguments.threads:
                settings = Settings(threads, isa=arguments.isa, bound=not arguments.called)
                comparisons.append(bench.compare(workload, settings))

    report.print_times("Ops", comparisons, "us")
    ranked = sorted((c for c in comparisons if c.speedup), key=lambda c: c.speedup or 0)
    if len(ranked) > _WORST_ROWS:
        report.print_times("The worst rows", ranked[:_WORST_ROWS], "us")
    report.print_geometric_means(comparisons)
    return report.finish(comparisons, arguments.json, isa=arguments.isa, called=arguments.called)


if __name__ == "__main__":
    sys.exit(main())
