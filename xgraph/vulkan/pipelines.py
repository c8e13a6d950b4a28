"""Compiles shaders into pipelines, in parallel, and keeps the driver's work in a cache file."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

import xgraph
from xgraph import _vulkan
from xgraph.errors import Error
from xgraph.formats.storage import write_file
from xgraph.vulkan.device import Device
from xgraph.vulkan.kernel import Shader

_MAGIC = b"xgraph pipelines"
_DIGEST_BYTES = 32
#: What a driver returns for a cache that holds nothing.
_BARE_HEADER_BYTES = 32
#: A damaged cache is replaced, but a model named by mistake must not be.
_PRECIOUS = {".xg", ".onnx", ".tflite", ".pte", ".npy", ".npz", ".py"}
_FOLDER_BYTES = 256 << 20


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


class Pipelines:
    """The cache file is `path`, or else one in the user's folder named after the first shaders.

    It holds a magic string, a checksum that also covers device, driver and version, a count,
    that many digests of shaders, and the driver's data for those.
    """

    def __init__(self, device: Device, path: Path | None = None) -> None:
        self._device, self._path, self._given = device, path, path is not None
        self._key = f"{xgraph.__version__} {device.info.identity}".encode()
        self._compiled: dict[Shader, _vulkan.Handle] = {}
        self._saved: set[bytes] = set()
        self._cache: _vulkan.Handle | None = None
        if path is not None and not self._load(path):
            self._save()

    def __getitem__(self, shader: Shader) -> _vulkan.Handle:
        return self._compiled[shader]

    def compile(self, shaders: Iterable[Shader]) -> None:
        with self.compiling(shaders):
            pass

    @contextlib.contextmanager
    def compiling(self, shaders: Iterable[Shader]) -> Iterator[None]:
        """Compiles on other threads while the body runs."""
        missing = [shader for shader in dict.fromkeys(shaders) if shader not in self._compiled]
        digests = {_digest(shader.spirv) for shader in missing}
        if missing and self._path is None:
            name = _digest(self._key, *sorted(digests)).hex()[:32]
            self._path = platformdirs.user_cache_path("xgraph") / "vulkan" / f"{name}.pipelines"
            self._load(self._path)
        # Long shaders start first, so that none is left to finish alone.
        missing.sort(key=lambda shader: -len(shader.spirv))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            handles = pool.map(self._create, missing)
            yield
            self._compiled.update(zip(missing, handles, strict=True))
        if not digests <= self._saved:
            self._saved |= digests
            self._save()

    def _create(self, shader: Shader) -> _vulkan.Handle:
        assert self._cache is not None
        return _vulkan.pipeline(self._cache, *shader)

    def _load(self, path: Path) -> bool:
        """Whether the file was sound. Drivers trust their data, so nothing else reaches them."""
        try:
            contents = path.read_bytes() if path.is_file() else b""
        except OSError:
            contents = b""
        if path.suffix.lower() in _PRECIOUS and not _MAGIC.startswith(contents[: len(_MAGIC)]):
            raise Error(f"{str(path)!r} is not a cache file, so it was left alone; name another")
        body = contents[len(_MAGIC) + _DIGEST_BYTES :]
        sound = contents.startswith(_MAGIC + _digest(self._key, body))
        end = 4 + _DIGEST_BYTES * int.from_bytes(body[:4], "little") if sound else 0
        self._saved = {body[i : i + _DIGEST_BYTES] for i in range(4, end, _DIGEST_BYTES)}
        self._cache = _vulkan.cache(self._device.handle, body[end:] if sound else b"")
        return sound

    def _save(self) -> None:
        assert self._cache is not None and self._path is not None
        data = _vulkan.cache_data(self._cache)
        if not self._given and len(data) <= _BARE_HEADER_BYTES:
            return
        body = b"".join([len(self._saved).to_bytes(4, "little"), *sorted(self._saved), data])
        # A cache changes speed and nothing else, so one that cannot be written is passed over.
        with contextlib.suppress(Error, OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_file(self._path, [_MAGIC, _digest(self._key, body), body])
            if not self._given:
                _prune(self._path.parent)


def _prune(folder: Path) -> None:
    """Deletes the oldest files once the folder is full."""
    files = [(path.stat(), path) for path in folder.glob("*.pipelines")]
    total = 0
    for status, path in sorted(files, key=lambda pair: -pair[0].st_mtime):
        total += status.st_size
        if total > _FOLDER_BYTES:
            path.unlink()
