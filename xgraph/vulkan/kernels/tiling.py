"""Chooses the tile of a product, and into how many parts to split its sum."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from xgraph.ir.dims import ceil_divide
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.shaders.kernel import EXTREMES_BYTES


class Tiling(NamedTuple):
    """See gemm.glsl. A worker computes `worker_m` x `worker_n` sums."""

    arithmetic: str
    m: int
    n: int
    k: int
    worker_m: int
    worker_n: int
    teams: int
    #: How matrix units get B: "blocked" or "int4", or else as floats through shared memory.
    form: str = ""
    splits: int = 1

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}/{self.worker_m}x{self.worker_n}"

    @property
    def blocked(self) -> bool:
        return self.form == "blocked"

    @property
    def _matrix(self) -> bool:
        return self.arithmetic == "float16"

    def threads(self, info: DeviceInfo) -> int:
        workers = self.m // self.worker_m * (self.n // self.worker_n) * self.teams
        return workers * (info.subgroup_size if self._matrix else 1)

    def residents(self, info: DeviceInfo) -> int:
        """About how many workgroups a core has registers for."""
        registers = 32 + self._held_words(info) + self.worker_m * (0.5 if self._matrix else 4)
        return max(int(_REGISTERS_PER_CORE / self.threads(info) / min(registers, 255)), 1)

    def within_registers(self, info: DeviceInfo) -> Tiling | None:
        """The same tile, shared among enough workers that none spills its sums; or None."""
        held = self._held_words(info) + (0 if self._matrix else 4 * self.worker_m + self.worker_n)
        # The last quarter is for addresses and the fragments being multiplied.
        if held <= 0.75 * (info.matrix_registers if self._matrix else info.registers):
            return self
        least_m, least_n = info.matrix_shape[:2] if self._matrix else (1, 4)
        if self.worker_n > max(self.worker_m, least_n):
            return self._replace(worker_n=self.worker_n // 2).within_registers(info)
        if self.worker_m > least_m:
            return self._replace(worker_m=self.worker_m // 2).within_registers(info)
        return None

    def _held_words(self, info: DeviceInfo) -> float:
        """A thread's sums, and its loads for the next round."""
        loads = (
            self.k
            * (self.m + self.n * (0.375 if self.form == "int4" else 1))
            * (0.5 if self._matrix else 1)
        )
        return (self.m * self.n * self.teams + loads) / self.threads(info)

    def settings(self, info: DeviceInfo) -> dict[str, int]:
        per_chunk, fragment = (8, info.matrix_shape) if self._matrix else (4, (1, 4, 4))
        a, b = self.m * (self.k // per_chunk | 1), self.k * (self.n // per_chunk | self._matrix)
        staged, bands = a + {"blocked": a, "int4": a * self.n // self.m}.get(self.form, b), 1
        sums = self.teams * self.m * (self.n // 4 | 1) if self._matrix or self.teams > 1 else 0
        while (
            sums // bands > max(staged, info.max_shared_bytes // 40)
            and bands < self.worker_m // fragment[0]
        ):
            bands *= 2
        return {
            "TILE_M": self.m,
            "TILE_N": self.n,
            "TILE_K": self.k,
            "FRAGMENTS_M": self.worker_m // fragment[0],
            "FRAGMENTS_N": self.worker_n // fragment[1],
            "TEAMS": self.teams,
            "BANDS": bands,
            "SHARED_CHUNKS": max(staged, sums // bands),
            **dict(zip(("FRAGMENT_M", "FRAGMENT_N", "FRAGMENT_K"), fragment, strict=True)),
        }

    def fits(self, info: DeviceInfo) -> bool:
        widest = max(self.n // 4, self.k // (8 if self._matrix else 4))
        shared = self.settings(info)["SHARED_CHUNKS"] * 16 + EXTREMES_BYTES
        return widest <= self.threads(info) <= info.max_threads and shared <= info.max_shared_bytes


class _Costs(NamedTuple):
    """Microseconds, fitted to about 11,000 timings of 50 products on an NVIDIA H100."""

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


#: By arithmetic, or by form: the costs, and tiles as (m, n, k, worker_m, worker_n, teams).
# fmt: off
_TUNED = {
    "float32": (
        _Costs(0.4, 0.28, 0.46, 15, 4.7, 2.8, 0.056, 0.026, 1.4, 3.2, 0.38),
        [(128, 128, 32, 8, 8, 1), (128, 64, 32, 8, 4, 1), (64, 64, 32, 8, 4, 1),
         (64, 32, 16, 4, 4, 1), (64, 16, 32, 2, 4, 1), (32, 32, 128, 4, 4, 8),
         (16, 32, 64, 2, 4, 4), (16, 16, 128, 2, 4, 8), (16, 16, 64, 1, 4, 4)],
    ),
    "int8": (
        _Costs(0.23, 0.4, 1.9, 11, 5.5, 7.4, 0.17, 0.076, 0.34, 3.2, 0.31),
        [(128, 128, 32, 8, 8, 1), (64, 64, 32, 8, 4, 1), (64, 32, 16, 4, 4, 1),
         (64, 16, 8, 2, 4, 1), (32, 32, 128, 4, 4, 8), (32, 32, 16, 2, 4, 1),
         (16, 32, 64, 2, 4, 4), (16, 16, 256, 2, 4, 16), (16, 16, 128, 2, 4, 8),
         (16, 32, 32, 2, 4, 4)],
    ),
    "float16": (
        _Costs(0.28, 0.45, 0.027, 6.5, 0, 0, 0.048, 0.052, 1.3, 2.5, 0.065),
        [(128, 128, 64, 64, 64, 1), (128, 128, 64, 64, 32, 1), (64, 64, 64, 32, 32, 1),
         (64, 32, 16, 16, 32, 1), (32, 64, 64, 16, 16, 1), (32, 32, 128, 16, 16, 2),
         (16, 32, 128, 16, 16, 4), (16, 16, 256, 16, 16, 8)],
    ),
    "int4": (
        _Costs(0.28, 0.45, 0.027, 6.5, 0, 0, 0.048, 0.052, 1.3, 2.5, 0.065),
        [(128, 128, 64, 64, 64, 1), (128, 128, 64, 64, 32, 1), (64, 64, 64, 32, 32, 1),
         (32, 64, 64, 16, 16, 1), (32, 32, 128, 16, 16, 2), (16, 32, 128, 16, 16, 4)],
    ),
    "blocked": (
        _Costs(0.6, 0.42, 0.09, 5.7, 0, 13, 0.027, 0, 2.0, 3.1, 0.11),
        [(128, 256, 64, 128, 32, 1), (128, 128, 64, 128, 32, 1), (64, 64, 64, 32, 32, 1),
         (64, 32, 16, 16, 32, 1), (32, 64, 128, 32, 16, 2), (32, 64, 64, 32, 16, 1),
         (32, 32, 32, 16, 16, 1), (16, 64, 256, 16, 16, 2), (16, 32, 256, 16, 16, 4),
         (16, 16, 512, 16, 16, 8), (16, 16, 128, 16, 16, 4)],
    ),
}
# fmt: on
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 256)
#: The steps in one part of a sum. A longer float32 sum would gather too much rounding error.
_SHORTEST_SHARE, _LONGEST_SHARE = 96, 1 << 14
#: A sum that is split for its accuracy aims for parts of this many steps.
_ACCURATE_SHARE = 256
_REGISTERS_PER_CORE = 1 << 16


@functools.cache
def tiles(info: DeviceInfo, arithmetic: str, form: str, every: bool = False) -> list[Tiling]:
    """Those that suit the device, or `every` one that it can run."""
    shapes = _TUNED[form or arithmetic][1]
    shared_out = (Tiling(arithmetic, *shape, form).within_registers(info) for shape in shapes)
    listed = [tile for tile in dict.fromkeys(shared_out) if tile]
    worker = info.matrix_shape[:2] if arithmetic == "float16" else (2, 4)
    smallest = Tiling(arithmetic, 32, 32, 16, *worker, 1, form)
    # A software device spends longer on compiling a large tile than it could save.
    fitting = [tile for tile in listed if (every or info.kind != "cpu") and tile.fits(info)]
    return [*fitting, smallest] if every else fitting or [smallest]


@functools.lru_cache(1024)
def choose(*problem: Any) -> Tiling:
    """By a model and not by trial, so that every run adds in the same order."""
    return ranked(*problem)[0]


def ranked(
    info: DeviceInfo,
    cores: int,
    arithmetic: str,
    form: str,
    batch: int,
    rows: int,
    columns: int,
    terms: int,
    rows_vary: bool,
    every: bool = False,
) -> list[Tiling]:
    """Each of the `tiles` with each number of parts, from the fastest by the model."""
    costs = _TUNED[form or arithmetic][0]
    steps = ceil_divide(terms, 4) if arithmetic == "int8" else terms

    def microseconds(tile: Tiling, rows: int) -> float:
        m, n, k, threads = tile.m, tile.n, tile.k, tile.threads(info)
        groups = batch * ceil_divide(rows, m) * ceil_divide(columns, n) * tile.splits
        rounds, per_core = ceil_divide(steps, k * tile.splits), ceil_divide(groups, cores)
        waves = ceil_divide(per_core, tile.residents(info))
        waiting = costs.start + costs.serial_results * m * n / threads / 100
        waiting += rounds * (costs.round + costs.serial_products * m * n * k / threads / 1e3)
        step = (costs.products + costs.reads / tile.worker_m) * m * n / 1e6
        step += (costs.a_terms * m + costs.b_terms * n) / 1e3
        busy = rounds * k * step + costs.results * m * n * tile.teams / 1e4
        partials = tile.splits * batch * rows * columns / cores / 1e3
        second = costs.second_dispatch + costs.partials * partials if tile.splits > 1 else 0
        return math.hypot(waves * waiting, per_core * busy) + second

    fewest = ceil_divide(steps, _LONGEST_SHARE)
    if fewest > 1 and arithmetic != "int8":
        # Parts as short as can be, while their results take no more room than the operands.
        fewest = max(fewest, steps // max(rows * columns // (rows + columns), _ACCURATE_SHARE))
    candidates = (
        tile._replace(splits=max(splits, fewest))
        for tile in tiles(info, arithmetic, form, every)
        for splits in _SPLITS
        if splits == 1 or (splits - 1) * tile.k < steps >= splits * _SHORTEST_SHARE
    )
    # A dynamic size is from half to twice its typical value. Each counts by its relative time.
    samples = (ceil_divide(rows, 2), rows, 2 * rows - 1) if rows_vary else (rows,)
    return sorted(candidates, key=lambda tile: math.prod(microseconds(tile, n) for n in samples))
