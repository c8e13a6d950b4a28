"""The driver's cache of compiled pipelines, and the file that keeps it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path

import platformdirs

import xgraph
from xgraph import _vulkan
from xgraph.formats.checksum import digest
from xgraph.runtime.cache_file import CacheFile
from xgraph.vulkan.device import Device
from xgraph.vulkan.dispatch import Shader

_DIGEST_BYTES = len(digest([]))
#: What a driver returns for a cache that holds nothing.
_BARE_HEADER_BYTES = 32
_FOLDER_BYTES = 256 << 20


class PipelineCache:
    """The file's body is a count, that many digests of shaders, and the driver's data for those."""

    def __init__(self, device: Device, path: Path | None, shaders: Iterable[Shader] = ()) -> None:
        """Without a path, the file lies in the user's folder and is named after the shaders."""
        key = f"{xgraph.__version__} {device.info.identity}".encode()
        self._in_own_folder = path is None
        if path is None:
            name = digest([key, *sorted(_digests(shaders))]).hex()
            path = platformdirs.user_cache_path("xgraph") / "vulkan" / f"{name}.pipelines"
        self.file = CacheFile(path, key)
        # Drivers trust their data, so they get nothing but a body whose checksum was right.
        body = bytes(self.file.read() or b"")
        end = min(4 + _DIGEST_BYTES * int.from_bytes(body[:4], "little"), len(body))
        self._saved = {body[i : i + _DIGEST_BYTES] for i in range(4, end, _DIGEST_BYTES)}
        self._handle = _vulkan.cache(device.handle, body[end:])

    def compile(self, shader: Shader) -> _vulkan.Handle:
        return _vulkan.pipeline(self._handle, *shader)

    def save(self, shaders: Iterable[Shader]) -> None:
        """Writes the file, unless it has these compiled shaders already."""
        added = _digests(shaders) - self._saved
        if not added:
            return
        self._saved |= added
        data = _vulkan.cache_data(self._handle)
        if self._in_own_folder and len(data) <= _BARE_HEADER_BYTES:
            return
        self.file.write([len(self._saved).to_bytes(4, "little"), *sorted(self._saved), data])
        if self._in_own_folder:
            with contextlib.suppress(OSError):
                _prune(self.file.path.parent)


def _digests(shaders: Iterable[Shader]) -> set[bytes]:
    return {digest([shader.spirv]) for shader in shaders}


def _prune(folder: Path) -> None:
    """Deletes the oldest files once the folder is full."""
    files = [(path.stat(), path) for path in folder.glob("*.pipelines")]
    total = 0
    for status, path in sorted(files, key=lambda pair: -pair[0].st_mtime):
        total += status.st_size
        if total > _FOLDER_BYTES:
            path.unlink()
