"""The driver's cache of compiled pipelines, and the user's folder that keeps such caches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path

import platformdirs

import xgraph
from xgraph import _vulkan
from xgraph.formats.checksum import digest
from xgraph.runtime.cache_file import CacheFile
from xgraph.vulkan.dispatch import Shader
from xgraph.vulkan.runtime.device import Device

#: What a driver returns for a cache that holds nothing.
_BARE_HEADER_BYTES = 32
_FOLDER_BYTES = 256 << 20


class DriverCache:
    def __init__(self, device: Device, data: bytes = b"") -> None:
        """Drivers trust their data, so give nothing but bytes whose checksum was right."""
        self._handle = _vulkan.cache(device.handle, data)

    def compile(self, shader: Shader) -> _vulkan.Handle:
        return _vulkan.pipeline(self._handle, *shader)

    def data(self) -> bytes:
        return _vulkan.cache_data(self._handle)

    def save(self) -> None:
        """Called once its shaders are compiled."""


class FolderCache(DriverCache):
    """For one set of shaders. It lies in the user's cache folder, in a file named after those."""

    def __init__(self, device: Device, shaders: Iterable[Shader]) -> None:
        key = f"{xgraph.__version__} {device.info.identity}".encode()
        name = digest([key, *sorted(digest([shader.spirv]) for shader in shaders)]).hex()
        path = platformdirs.user_cache_path("xgraph") / "vulkan" / f"{name}.pipelines"
        self._file = CacheFile(path, key + b" driver data")
        body = self._file.read()
        self._is_saved = body is not None
        super().__init__(device, bytes(body or b""))

    def save(self) -> None:
        if not self._is_saved and len(data := self.data()) > _BARE_HEADER_BYTES:
            self._file.write([data])
            with contextlib.suppress(OSError):
                _prune(self._file.path.parent)


def _prune(folder: Path) -> None:
    """Deletes the oldest files once the folder is full."""
    files = [(path.stat(), path) for path in folder.glob("*.pipelines")]
    total = 0
    for status, path in sorted(files, key=lambda pair: -pair[0].st_mtime):
        total += status.st_size
        if total > _FOLDER_BYTES:
            path.unlink()
