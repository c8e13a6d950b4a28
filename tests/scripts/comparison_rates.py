"""Measures how often `bench` sees a change that is not there, and finds one that is.

Of 100 comparisons, at most 5 of a graph with itself may show a change, and at least 90 must find
that a graph takes 10% longer. Run it on the machine in question; it takes minutes.
"""

import argparse
import statistics
import sys
from collections import Counter

import numpy as np

import xgraph as xg


def layers(count: int, width: int, rows: int) -> xg.Graph:
    """Every layer has the same weights, so eleven take 10% longer than ten."""
    weights = np.random.default_rng(0).standard_normal((width, width), np.float32) / width**0.5
    b = xg.Builder()
    x = b.input("x", (rows, width))
    for _ in range(count):
        x = x.fully_connected(weights).tanh()
    return b.output("y", x).build()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comparisons", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each side")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--device", default="cpu")
    arguments = vars(parser.parse_args())
    count, shape = arguments.pop("comparisons"), (arguments.pop("width"), arguments.pop("rows"))

    found = {}
    for depth, title in (10, "itself"), (11, "10% more work"):
        graphs = {"before": layers(10, *shape), "after": layers(depth, *shape)}
        ratios = [xg.bench(graphs, versus="graph", **arguments).ratios[0] for _ in range(count)]
        found[depth] = Counter(ratio.verdict for ratio in ratios)
        middle = statistics.median(ratio.ratio for ratio in ratios)
        margin = statistics.median(ratio.high / ratio.ratio - 1 for ratio in ratios)
        print(f"{title}: {dict(found[depth])}; median ratio {middle:.3f}, margin {margin:.1%}")
    sys.exit(found[10]["same"] < 0.95 * count or found[11]["slower"] < 0.9 * count)


if __name__ == "__main__":
    main()
