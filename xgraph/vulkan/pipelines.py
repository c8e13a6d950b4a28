"""Compiles shaders into pipelines, in parallel."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xgraph import _vulkan
from xgraph.vulkan.device import Device
from xgraph.vulkan.dispatch import Shader
from xgraph.vulkan.pipeline_cache import PipelineCache


class Pipelines:
    """The driver's work is kept in `path`, or else in a file named after the first shaders."""

    def __init__(self, device: Device, path: Path | None = None) -> None:
        self._device = device
        self._compiled: dict[Shader, _vulkan.Handle] = {}
        self._cache = None if path is None else PipelineCache(device, path)

    def __getitem__(self, shader: Shader) -> _vulkan.Handle:
        return self._compiled[shader]

    def compile(self, shaders: Iterable[Shader]) -> None:
        with self.compiling(shaders):
            pass

    @contextlib.contextmanager
    def compiling(self, shaders: Iterable[Shader]) -> Iterator[None]:
        """Compiles on other threads while the body runs."""
        missing = [shader for shader in dict.fromkeys(shaders) if shader not in self._compiled]
        if not missing:
            yield
            return
        if self._cache is None:
            self._cache = PipelineCache(self._device, None, missing)
        # Long shaders start first, so that none is left to finish alone.
        missing.sort(key=lambda shader: -len(shader.spirv))
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            handles = pool.map(self._cache.compile, missing)
            yield
            self._compiled.update(zip(missing, handles, strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        self._cache.save(missing)
