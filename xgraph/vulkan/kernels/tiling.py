"""Chooses the tile of a product, and into how many parts to split its sum."""

from __future__ import annotations

from typing import NamedTuple

from xgraph.vulkan.device import DeviceInfo
from xgraph.vulkan.kernel import Target


class Tiling(NamedTuple):
    """See gemm.glsl. A worker computes `worker_m` x `worker_n` sums."""

    arithmetic: str
    m: int
    n: int
    k: int
    worker_m: int
    worker_n: int
    teams: int
    blocked: bool = False
    splits: int = 1

    @property
    def _matrix(self) -> bool:
        return self.arithmetic == "float16"

    def threads(self, info: DeviceInfo) -> int:
        workers = self.m // self.worker_m * (self.n // self.worker_n) * self.teams
        return workers * (info.subgroup_size if self._matrix else 1)

    def settings(self, info: DeviceInfo) -> dict[str, int]:
        per_chunk, fragment = (8, info.matrix_shape) if self._matrix else (4, (1, 4, 4))
        a, b = self.m * (self.k // per_chunk | 1), self.k * (self.n // per_chunk | self._matrix)
        staged, bands = a + (a if self.blocked else b), 1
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
        shared = self.settings(info)["SHARED_CHUNKS"] * 16
        return widest <= self.threads(info) <= info.max_threads and shared <= info.max_shared_bytes


_PLAIN = [
    (64, 64, 32, 8, 4, 1),
    (64, 32, 32, 4, 4, 2),
    (32, 32, 64, 4, 4, 4),
    (32, 32, 32, 4, 4, 2),
]
_MATRIX = [
    (128, 256, 64, 128, 32, 1),
    (64, 64, 64, 32, 32, 1),
    (32, 32, 128, 16, 16, 2),
    (32, 32, 32, 16, 16, 1),
]


def tiles(info: DeviceInfo, arithmetic: str, blocked: bool) -> list[Tiling]:
    """Those that suit the device."""
    listed = [
        Tiling(arithmetic, *tile, blocked)
        for tile in (_MATRIX if arithmetic == "float16" else _PLAIN)
    ]
    worker = info.matrix_shape[:2] if arithmetic == "float16" else (2, 4)
    smallest = Tiling(arithmetic, 32, 32, 16, *worker, 1, blocked)
    # A software device spends longer on compiling a large tile than it could save.
    return [tile for tile in listed if info.kind != "cpu" and tile.fits(info)] or [smallest]


def choose(
    target: Target, arithmetic: str, blocked: bool, batch: int, rows: int, columns: int, terms: int
) -> Tiling:
    steps = -(-terms // 4) if arithmetic == "int8" else terms

    def cost(tile: Tiling) -> float:
        groups = batch * -(-rows // tile.m) * -(-columns // tile.n) * tile.splits
        rounds = -(-steps // (tile.k * tile.splits))
        waves = -(-groups // target.cores)
        rate = 1200e3 if arithmetic == "float16" else 140e3
        work = tile.k * (tile.m * tile.n / rate + (tile.m + tile.n) / 25e3) * waves
        return rounds * max(work, 0.4) + waves * tile.m * tile.n / 8e3 + 2.5 * (tile.splits > 1)

    return min(
        (
            tile._replace(splits=s)
            for tile in tiles(target.info, arithmetic, blocked)
            for s in (1, 2, 3, 4, 6, 8, 12, 16, 32)
        ),
        key=cost,
    )
