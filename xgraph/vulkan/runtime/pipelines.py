"""Compiles shaders into pipelines, in parallel."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from xgraph import _vulkan
from xgraph.vulkan.dispatch import Shader
from xgraph.vulkan.runtime.device import Device
from xgraph.vulkan.runtime.pipeline_cache import DriverCache, FolderCache


class Pipeline:
    #: As a program's constant.
    size = _vulkan.PIPELINE_SIZE

    def __init__(self, shader: Shader, handle: _vulkan.Handle) -> None:
        self.shader, self._handle, self.address = shader, handle, int(handle)


class Pipelines:
    """The driver's work is kept in `cache`, or else in the user's cache folder."""

    def __init__(self, device: Device, cache: DriverCache | None = None) -> None:
        self.device, self.cache = device, cache
        self._compiled: dict[Shader, Pipeline] = {}

    def __getitem__(self, shader: Shader) -> Pipeline:
        return self._compiled[shader]

    def __len__(self) -> int:
        return len(self._compiled)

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
        cache = self.cache or FolderCache(self.device, missing)
        # Long shaders start first, so that none is left to finish alone.
        missing.sort(key=lambda shader: -len(shader.spirv))
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            handles = pool.map(cache.compile, missing)
            yield
            self._compiled.update(zip(missing, map(Pipeline, missing, handles), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        cache.save()
