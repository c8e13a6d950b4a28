"""Times functions that are written with NumPy, as they are and through `xg.trace`."""

import argparse
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import xgraph as xg
from benchmarks.measure import relative_error, turns
from benchmarks.options import positive_integer
from benchmarks.report import print_table

Array = np.ndarray
_TURN_SECONDS = 0.03


def distances(a: Array, b: Array) -> Array:
    return np.sqrt(((a[:, None] - b[None]) ** 2).sum(-1))


def stencil(grid: Array) -> Array:
    new = grid.copy()
    new[1:-1, 1:-1] = 0.25 * (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:])
    return new


def standardize(x: Array) -> Array:
    return (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-6)


def k_means_step(points: Array, centers: Array) -> Array:
    nearest = np.argmin(np.linalg.norm(points[:, None] - centers, axis=2), axis=1)
    members = nearest[:, None] == np.arange(len(centers))
    return members.T @ points / np.maximum(members.sum(0), 1)[:, None]


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def cosine_similarity(a: Array, b: Array) -> Array:
    a = a / np.linalg.norm(a, axis=1, keepdims=True)
    return a @ (b / np.linalg.norm(b, axis=1, keepdims=True)).T


def haversine(first: Array, second: Array) -> Array:
    (north, east), (other_north, other_east) = np.radians(first), np.radians(second)
    across = np.cos(north) * np.cos(other_north) * np.sin((other_east - east) / 2) ** 2
    return 12742 * np.arcsin(np.sqrt(np.sin((other_north - north) / 2) ** 2 + across))


def logistic_gradient(x: Array, labels: Array, weights: Array) -> Array:
    return x.T @ (1 / (1 + np.exp(-(x @ weights))) - (labels > 0)) / len(x)


def gravity(positions: Array) -> Array:
    apart = positions[None] - positions[:, None]
    return (apart * ((apart**2).sum(-1, keepdims=True) + 0.01) ** -1.5).sum(1)


def moving_z_score(x: Array) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(x, 8)
    return (x[7:] - windows.mean(-1)) / windows.std(-1)


#: Each with the shapes of its inputs for a scale `n`.
FUNCTIONS: dict[Callable[..., Array], Callable[[int], dict[str, tuple[int, ...]]]] = {
    distances: lambda n: {"a": (n, 24), "b": (n // 2, 24)},
    stencil: lambda n: {"grid": (n, n)},
    standardize: lambda n: {"x": (10 * n, 50)},
    k_means_step: lambda n: {"points": (10 * n, 8), "centers": (12, 8)},
    softmax: lambda n: {"x": (n, 300)},
    cosine_similarity: lambda n: {"a": (n, 96), "b": (n // 4, 96)},
    haversine: lambda n: {"first": (2, 100 * n), "second": (2, 100 * n)},
    logistic_gradient: lambda n: {"x": (10 * n, 40), "labels": (10 * n,), "weights": (40,)},
    gravity: lambda n: {"positions": (n // 2, 3)},
    moving_z_score: lambda n: {"x": (100 * n,)},
}


def speedup(function: Callable[..., Array], scale: int, threads: int, rounds: int) -> list[float]:
    """The seconds of a call in NumPy and in a session, and their ratio."""
    random = np.random.default_rng(0)
    shapes = FUNCTIONS[function](scale)
    arrays = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    session = xg.Session(xg.trace(function, **arrays), threads=threads)
    calls: list[Callable[..., Any]] = [function, session]
    expected, actual = (call(*arrays.values()) for call in calls)
    if not (error := relative_error([actual], [expected])) < 1e-4:
        raise SystemExit(f"{function.__name__}: the relative error is {error:.1e}")
    seconds: dict[Callable[..., Any], list[float]] = {call: [] for call in calls}
    for call in turns(calls, rounds):
        timer = timeit.Timer(lambda call=call: call(*arrays.values()))  # type: ignore[misc]
        count = int(_TURN_SECONDS / timer.timeit(1)) + 1
        seconds[call].append(timer.timeit(count) / count)
    theirs, ours = map(statistics.median, seconds.values())
    return [theirs, ours, theirs / ours]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.numpy_functions", description=__doc__)
    parser.add_argument("--scales", nargs="+", type=positive_integer, default=[100, 1000])
    parser.add_argument("--threads", type=positive_integer, default=1, help="of both")
    parser.add_argument("--rounds", type=positive_integer, default=5)
    arguments = parser.parse_args()
    from threadpoolctl import threadpool_limits

    for scale in arguments.scales:
        with threadpool_limits(arguments.threads):
            rows = {
                f.__name__: speedup(f, scale, arguments.threads, arguments.rounds)
                for f in FUNCTIONS
            }
        mean = statistics.geometric_mean(ratio for *_, ratio in rows.values())
        cells = [
            [name, f"{a * 1e6:.0f}", f"{b * 1e6:.0f}", f"{r:.2f}"]
            for name, (a, b, r) in rows.items()
        ]
        header = ["function", "NumPy, µs", "xgraph, µs", "ratio"]
        print_table(f"scale {scale}", [header, *cells, ["geometric mean", "", "", f"{mean:.2f}"]])


if __name__ == "__main__":
    main()
