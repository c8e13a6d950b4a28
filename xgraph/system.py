"""All that the Python code does differently on Linux, macOS and Windows.

native/runtime/platform.h is its counterpart in C.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import math
import mmap
import os
import struct
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

_ARCHITECTURES = {"AMD64": "x86_64", "ARM64": "aarch64", "arm64": "aarch64"}
_MODEL_NUMBERS = "cpu family", "model", "CPU implementer", "CPU part"
#: How long to wait for another program to close a file.
_SHARING_SECONDS = 5

_file_position = threading.Lock()


def architecture() -> str:
    """By Linux's name for it."""
    if sys.platform == "win32":
        name = os.environ.get("PROCESSOR_ARCHITECTURE", "AMD64")
    else:
        name = os.uname().machine
    return _ARCHITECTURES.get(name, name)


def processor_name() -> str:
    """With its maker's numbers for the model, as a virtual machine may give a vague name."""
    if sys.platform == "win32":
        return os.environ.get("PROCESSOR_IDENTIFIER", architecture())
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    numbers = [f"{key} {facts[key]}" for key in _MODEL_NUMBERS if key in facts]
    return ", ".join([facts.get("model name", architecture()), *numbers])


def processor_quota(root: Path = Path("/")) -> float:
    """The tightest quota, in processors, of this process's control group and its ancestors."""
    quota = math.inf
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            for folder in Path(group), *Path(group).parents:
                place = root / "sys/fs/cgroup" / controllers / folder.relative_to("/")
                with contextlib.suppress(OSError, ValueError):
                    share, period = " ".join((place / name).read_text() for name in files).split()
                    quota = min(quota, int(share) / int(period)) if int(share) > 0 else quota
    return quota


def l2_size() -> int:
    """The bytes in the first core's second-level cache, or 0 if the system does not say."""
    if sys.platform == "win32":
        return _windows_l2_size()
    if sys.platform == "darwin":
        return int.from_bytes(_sysctl("hw.l2cachesize"), sys.byteorder)
    with contextlib.suppress(OSError):
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(text.rstrip("K\n")) << 10
    return 0


def _sysctl(name: str) -> bytes:
    """Empty if macOS does not know the name."""
    answer, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), answer, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if failed else answer.raw[: size.value]


if sys.platform == "win32":
    _kernel32 = ctypes.WinDLL("kernel32")

    def _windows_l2_size() -> int:
        # A SYSTEM_LOGICAL_PROCESSOR_INFORMATION's relation, and for a cache its level and size.
        record, cache_relation = struct.Struct("<8xI4xB3xI8x"), 2
        records, size = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32(1 << 16)
        if not _kernel32.GetLogicalProcessorInformation(records, ctypes.byref(size)):
            return 0
        found = record.iter_unpack(records.raw[: size.value])
        return next((n for kind, level, n in found if (kind, level) == (cache_relation, 2)), 0)


def register_at_fork(**hooks: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def keep_loaded(address: int) -> None:
    """Keeps the shared library that holds this address, if one does, until the process ends."""
    if sys.platform == "win32":
        pin_by_address, module = 1 | 4, ctypes.c_void_p()
        _kernel32.GetModuleHandleExW(pin_by_address, ctypes.c_void_p(address), ctypes.byref(module))
        return
    info = (ctypes.c_char_p * 4)()  # A `Dl_info`, which starts with the library's path.
    if ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), info):
        ctypes.CDLL(os.fsdecode(info[0] or b""), os.RTLD_NOLOAD)


def read_at(file: io.BufferedReader, start: int, into: memoryview) -> int:
    """Reads some bytes, and returns how many. Threads may share the file."""
    if sys.platform == "win32":
        with _file_position:
            file.seek(start)
            return file.readinto(into)
    return os.preadv(file.fileno(), [into], start)


def replace(source: Path, target: Path) -> None:
    """In one step. Windows refuses while the target is open, which is never for long by xgraph."""
    deadline = time.monotonic() + _SHARING_SECONDS
    while sys.platform == "win32" and time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.01)
    os.replace(source, target)


def small_pages(size: int) -> mmap.mmap:
    """Zeros, of which only the pages that are written to become resident."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The kernel has no huge pages.
            mapping.madvise(mmap.MADV_NOHUGEPAGE)
    return mapping


def releasable_pages(size: int) -> mmap.mmap:
    """Memory that an unnamed file backs. Raises `OSError` where there is none to be had."""
    if sys.platform != "linux":
        raise OSError("only Linux releases pages when it is told to")
    import tempfile  # Slow to import, and seldom needed.

    with tempfile.TemporaryFile() as file:
        os.posix_fallocate(file.fileno(), 0, size)
        mapping = mmap.mmap(file.fileno(), size)
    with contextlib.suppress(OSError):  # The kernel has no huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def release_pages(mapping: mmap.mmap, start: int, size: int) -> None:
    """Takes a part of `releasable_pages` out of the resident size."""
    if sys.platform == "linux":
        mapping.madvise(mmap.MADV_DONTNEED, start, size)


def private_file_mappings() -> list[range]:
    """The addresses at which files are mapped copy-on-write. Only Linux lists them."""
    with contextlib.suppress(FileNotFoundError):
        lines = map(str.split, Path("/proc/self/maps").read_text(errors="replace").splitlines())
        spans = (span for span, mode, _, _, inode, *_ in lines if "p" in mode and inode != "0")
        return [range(*(int(end, 16) for end in span.split("-"))) for span in spans]
    return []
