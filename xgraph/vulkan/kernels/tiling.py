"""The shapes of a product's tiles, and what each needs of a device."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.shaders.kernel import EXTREMES_BYTES

_REGISTERS_PER_CORE = 1 << 16
#: Teams add up their sums in bands, each of which takes at most this much shared memory.
_BAND_CHUNKS = 2048


class Tiling(NamedTuple):
    """For gemm.glsl. A worker computes `worker_m` x `worker_n` sums."""

    #: "float32", "int8", "float16", or "int4", where matrix units get B from nibbles.
    kind: str
    m: int
    n: int
    k: int
    worker_m: int
    worker_n: int
    teams: int
    splits: int = 1

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}/{self.worker_m}x{self.worker_n}"

    @property
    def arithmetic(self) -> str:
        """The dtype of the terms that the template loads."""
        return {"int4": "float16", "split": "float32"}.get(self.kind, self.kind)

    @property
    def on_matrix_units(self) -> bool:
        return self.arithmetic == "float16"

    @property
    def chunk_steps(self) -> int:
        """The steps of the sum in 16 bytes. A step is a word, or else a float16."""
        return 8 if self.on_matrix_units else 4

    @property
    def step_terms(self) -> int:
        return 16 // self.chunk_steps // np.dtype(self.arithmetic).itemsize

    @property
    def workers(self) -> int:
        return self.m // self.worker_m * (self.n // self.worker_n) * self.teams

    def threads(self, info: DeviceInfo) -> int:
        return self.workers * (info.subgroup_size if self.on_matrix_units else 1)

    def residents(self, info: DeviceInfo) -> int:
        """About how many workgroups a core has registers for."""
        operands = self.worker_m * (0.5 if self.on_matrix_units else 4)
        registers = min(32 + self._held_words(info) + operands, 255)
        return max(int(_REGISTERS_PER_CORE / self.threads(info) / registers), 1)

    def within_registers(self, info: DeviceInfo) -> Tiling | None:
        """The same tile, shared among enough workers that none spills its sums; or None."""
        held = self._held_words(info) + (
            0 if self.on_matrix_units else 4 * self.worker_m + self.worker_n
        )
        # The last quarter is for addresses and the fragments being multiplied.
        if held <= 0.75 * (info.matrix_registers if self.on_matrix_units else info.registers):
            return self
        least_m, least_n = info.matrix_shape[:2] if self.on_matrix_units else (1, 4)
        if self.worker_n > max(self.worker_m, least_n):
            return self._replace(worker_n=self.worker_n // 2).within_registers(info)
        if self.worker_m > least_m:
            return self._replace(worker_m=self.worker_m // 2).within_registers(info)
        return None

    def _held_words(self, info: DeviceInfo) -> float:
        """A thread's sums, and its loads for the next round."""
        steps = self.k * (self.m + self.n * (0.375 if self.kind == "int4" else 1))
        return (self.m * self.n * self.teams + steps * 4 / self.chunk_steps) / self.threads(info)

    def _fragment(self, info: DeviceInfo) -> tuple[int, int, int]:
        return info.matrix_shape if self.on_matrix_units else (1, 4, 4)

    def _bands_and_chunks(self, info: DeviceInfo) -> tuple[int, int]:
        """In how many bands the sums leave, and the size of the shared memory."""
        a = self.m * (self.k // self.chunk_steps | 1)
        b = self.k * (self.n // self.chunk_steps | self.on_matrix_units)
        staged, bands = a + (a * self.n // self.m if self.kind == "int4" else b), 1
        sums = self.teams * self.m * (self.n // 4 | 1) * (self.on_matrix_units or self.teams > 1)
        most_bands = self.worker_m // self._fragment(info)[0]
        while sums // bands > max(staged, info.max_shared_bytes // 40) and bands < most_bands:
            bands *= 2
        return bands, max(staged, sums // bands)

    def settings(self, info: DeviceInfo) -> dict[str, int]:
        fragment, (bands, chunks) = self._fragment(info), self._bands_and_chunks(info)
        return {
            "TILE_M": self.m,
            "TILE_N": self.n,
            "TILE_K": self.k,
            "FRAGMENTS_M": self.worker_m // fragment[0],
            "FRAGMENTS_N": self.worker_n // fragment[1],
            "TEAMS": self.teams,
            "BANDS": bands,
            "SHARED_CHUNKS": chunks,
            **dict(zip(("FRAGMENT_M", "FRAGMENT_N", "FRAGMENT_K"), fragment, strict=True)),
        }

    def fits(self, info: DeviceInfo) -> bool:
        widest = max(self.n // 4, self.k // self.chunk_steps)
        return widest <= self.threads(info) and self._fits_workgroup(info, 0)

    def _fits_workgroup(self, info: DeviceInfo, more_bytes: int) -> bool:
        shared = self._bands_and_chunks(info)[1] * 16 + EXTREMES_BYTES + more_bytes
        return self.threads(info) <= info.max_threads and shared <= info.max_shared_bytes


class RegisterTiling(Tiling):
    """For gemm_registers.glsl. `kind` is "float16", "int8" or "split", and a step is a word."""

    @property
    def on_matrix_units(self) -> bool:
        return True

    @property
    def chunk_steps(self) -> int:
        return 4

    @property
    def is_staged(self) -> bool:
        return self.n > self.worker_n or self.kind != "float16"

    def within_registers(self, info: DeviceInfo) -> Tiling:
        """Only GPUs of the kind that these tiles were chosen on have the layout "quads"."""
        return self

    def _held_words(self, info: DeviceInfo) -> float:
        depth, lanes = self.k // self.teams, info.subgroup_size
        a = self.m * self.k / self.workers if self.is_staged else self.worker_m * depth
        parts = 2 * depth * self.worker_n * (self.kind == "split")
        return (self.worker_n * (self.worker_m + depth) + a + parts) / lanes

    def _fragment(self, info: DeviceInfo) -> tuple[int, int, int]:
        m, n, k = info.matrix_shape
        return m, n, info.matrix_int8_terms if self.kind == "int8" else k

    def _bands_and_chunks(self, info: DeviceInfo) -> tuple[int, int]:
        width, down = self.k // 4, self.worker_m // info.matrix_shape[0]
        staged = 2 * (self.m + 1) * width if self.is_staged else 1
        if self.kind == "int8":
            staged = 2 * self.m * (width + 1) + self.workers * 32 * (width // self.teams + 1)
        if self.teams == 1:
            # Bands of two rows of fragments keep more loads in flight, but double the code.
            return down // (1 if down % 2 or self.kind == "int8" else 2), staged
        sums = self.teams * self.m * self.n // 4
        bands = 1 if sums <= max(staged, _BAND_CHUNKS) else down
        return bands, max(staged, sums // bands)

    def fits(self, info: DeviceInfo) -> bool:
        return self._fits_workgroup(info, 8 * self.m * (self.kind == "split"))
