"""Chooses the tile of a product, and into how many parts to split its sum."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from xgraph.ir.dims import ceil_divide
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.kernels.tiling import RegisterTiling, Tiling


class Form(NamedTuple):
    """A template, by the class of its tiles, and one of its kinds."""

    template: Callable[..., Tiling]
    kind: str


class Problem(NamedTuple):
    """A product, by its typical sizes, and the part of a device that it has to itself."""

    info: DeviceInfo
    cores: int
    form: Form
    batch: int
    rows: int
    columns: int
    terms: int
    rows_vary: bool


class _Costs(NamedTuple):
    """Microseconds, fitted to timings of about 70 products on NVIDIA's H100 and H200."""

    #: What one workgroup waits for: to start, each round, and for each thread a thousand products
    #: and a hundred results.
    start: float
    round: float
    serial_products: float
    serial_results: float
    #: What occupies a core: a million products, a million reads of B, a thousand terms of A and of
    #: B, and ten thousand results.
    products: float
    reads: float
    a_terms: float
    b_terms: float
    results: float
    #: A split sum: its second dispatch, and a thousand partial results for each core.
    second_dispatch: float
    partials: float


#: int4 is multiplied as float16.
_FLOAT16_COSTS = _Costs(0.28, 0.45, 0.027, 6.5, 0, 0, 0.048, 0.052, 1.3, 2.5, 0.065)
#: The costs, and tiles as (m, n, k, worker_m, worker_n, teams).
# fmt: off
_FITTED = {
    Form(Tiling, "float32"): (
        _Costs(0.4, 0.28, 0.46, 15, 4.7, 2.8, 0.056, 0.026, 1.4, 3.2, 0.38),
        [(128, 128, 32, 8, 8, 1), (128, 64, 32, 8, 4, 1), (64, 64, 32, 8, 4, 1),
         (64, 32, 16, 4, 4, 1), (64, 16, 32, 2, 4, 1), (32, 32, 128, 4, 4, 8),
         (16, 32, 64, 2, 4, 4), (16, 16, 128, 2, 4, 8), (16, 16, 64, 1, 4, 4)],
    ),
    Form(Tiling, "int8"): (
        _Costs(0.23, 0.4, 1.9, 11, 5.5, 7.4, 0.17, 0.076, 0.34, 3.2, 0.31),
        [(128, 128, 32, 8, 8, 1), (64, 64, 32, 8, 4, 1), (64, 32, 16, 4, 4, 1),
         (64, 16, 8, 2, 4, 1), (32, 32, 128, 4, 4, 8), (32, 32, 16, 2, 4, 1),
         (16, 32, 64, 2, 4, 4), (16, 16, 256, 2, 4, 16), (16, 16, 128, 2, 4, 8),
         (16, 32, 32, 2, 4, 4)],
    ),
    Form(Tiling, "float16"): (
        _FLOAT16_COSTS,
        [(128, 128, 64, 64, 64, 1), (128, 128, 64, 64, 32, 1), (64, 64, 64, 32, 32, 1),
         (64, 32, 16, 16, 32, 1), (32, 64, 64, 16, 16, 1), (32, 32, 128, 16, 16, 2),
         (16, 32, 128, 16, 16, 4), (16, 16, 256, 16, 16, 8)],
    ),
    Form(Tiling, "int4"): (
        _FLOAT16_COSTS,
        [(128, 128, 64, 64, 64, 1), (128, 128, 64, 64, 32, 1), (64, 64, 64, 32, 32, 1),
         (32, 64, 64, 16, 16, 1), (32, 32, 128, 16, 16, 2), (16, 32, 128, 16, 16, 4)],
    ),
    Form(RegisterTiling, "float16"): (
        _Costs(0.56, 0.44, 0.079, 7, 1.1, 16, 0.024, 0.0071, 1, 3.1, 0.2),
        [(96, 128, 32, 96, 32, 1), (80, 128, 32, 80, 32, 1), (64, 128, 32, 64, 32, 1),
         (48, 128, 64, 48, 32, 1), (48, 128, 64, 48, 32, 2), (64, 64, 32, 64, 32, 1),
         (32, 96, 128, 32, 32, 4), (32, 64, 64, 32, 32, 4), (64, 32, 16, 16, 32, 1),
         (32, 32, 32, 16, 32, 2), (32, 32, 64, 16, 32, 2), (32, 32, 256, 32, 32, 8),
         (48, 32, 256, 48, 32, 8), (16, 32, 128, 16, 32, 4), (16, 32, 192, 16, 32, 4),
         (16, 32, 256, 16, 32, 8), (16, 32, 384, 16, 32, 8)],
    ),
    Form(RegisterTiling, "int8"): (
        _Costs(0.88, 0.67, 0.16, 5.7, 0.57, 93, 0.049, 0.00089, 0.64, 2.3, 0.15),
        [(128, 128, 16, 128, 32, 1), (64, 128, 16, 64, 32, 1), (128, 64, 16, 64, 32, 1),
         (96, 128, 32, 96, 32, 1), (80, 128, 32, 80, 32, 1), (48, 128, 32, 48, 32, 1),
         (32, 32, 32, 16, 32, 2), (32, 32, 64, 32, 32, 4), (16, 32, 128, 16, 32, 4)],
    ),
    Form(RegisterTiling, "split"): (
        _Costs(0, 0.35, 0.32, 12, 2.2, 0, 0.096, 0, 2.4, 3.1, 0.2),
        [(64, 256, 32, 64, 32, 1), (48, 128, 32, 48, 32, 1), (96, 64, 32, 48, 32, 1),
         (32, 128, 32, 32, 32, 1)],
    ),
}
# fmt: on
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 256)
#: The steps in one part of a sum. A longer float32 sum would gather too much rounding error.
_SHORTEST_SHARE, _LONGEST_SHARE = 96, 1 << 14
#: A sum that is split for its accuracy aims for parts of this many steps.
_ACCURATE_SHARE = 256


@functools.cache
def tiles(info: DeviceInfo, form: Form, every: bool = False) -> list[Tiling]:
    """Those that suit the device, or `every` one that it can run."""
    template, kind = form
    shared_out = (template(kind, *shape).within_registers(info) for shape in _FITTED[form][1])
    listed = [tile for tile in dict.fromkeys(shared_out) if tile]
    side = info.matrix_shape[0]
    smallest: Tiling
    if template is RegisterTiling:
        smallest = template(kind, side, 32, 32 if kind == "split" else 16, side, 32, 1)
    else:
        worker = info.matrix_shape[:2] if kind in ("float16", "int4") else (2, 4)
        smallest = template(kind, 32, 32, 16, *worker, 1)
    # A software device spends longer on compiling a large tile than it could save.
    fitting = [tile for tile in listed if (every or info.kind != "cpu") and tile.fits(info)]
    return [*fitting, smallest] if every else fitting or [smallest]


@functools.lru_cache(1024)
def choose(problem: Problem) -> Tiling:
    """By a model and not by trial, so that every run adds in the same order."""
    return ranked(problem)[0]


def least_time(problem: Problem) -> float:
    return microseconds(problem, choose(problem), _FITTED[problem.form][0])


def microseconds(problem: Problem, tile: Tiling, costs: _Costs) -> float:
    info, cores, _, batch, rows, columns, terms, _ = problem
    m, n, k, threads = tile.m, tile.n, tile.k, tile.threads(info)
    groups = batch * ceil_divide(rows, m) * ceil_divide(columns, n) * tile.splits
    rounds = ceil_divide(terms, tile.step_terms * k * tile.splits)
    per_core = ceil_divide(groups, cores)
    waves = ceil_divide(per_core, tile.residents(info))
    waiting = costs.start + costs.serial_results * m * n / threads / 100
    waiting += rounds * (costs.round + costs.serial_products * m * n * k / threads / 1e3)
    step = (costs.products + costs.reads / tile.worker_m) * m * n / 1e6
    step += (costs.a_terms * m + costs.b_terms * n) / 1e3
    busy = rounds * k * step + costs.results * m * n * tile.teams / 1e4
    partials = tile.splits * batch * rows * columns / cores / 1e3
    second = costs.second_dispatch + costs.partials * partials if tile.splits > 1 else 0
    return math.hypot(waves * waiting, per_core * busy) + second


def ranked(problem: Problem, every: bool = False) -> list[Tiling]:
    """Each of the `tiles` with each number of parts, from the fastest by the model."""
    shapes, rows, columns = tiles(problem.info, problem.form, every), problem.rows, problem.columns
    steps, costs = ceil_divide(problem.terms, shapes[0].step_terms), _FITTED[problem.form][0]
    fewest = ceil_divide(steps, _LONGEST_SHARE)
    if fewest > 1 and problem.form.kind != "int8":
        # Parts as short as can be, while their results take no more room than the operands.
        fewest = max(fewest, steps // max(rows * columns // (rows + columns), _ACCURATE_SHARE))
    candidates = (
        tile._replace(splits=max(splits, fewest))
        for tile in shapes
        for splits in _SPLITS
        if splits == 1 or (splits - 1) * tile.k < steps >= splits * _SHORTEST_SHARE
    )
    # A dynamic size is from half to twice its typical value. Each counts by its relative time.
    counts = (ceil_divide(rows, 2), rows, 2 * rows - 1) if problem.rows_vary else (rows,)
    samples = [problem._replace(rows=count) for count in counts]
    return sorted(candidates, key=lambda x: math.prod(microseconds(p, x, costs) for p in samples))
