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
from collections.abc import Callable, Set
from pathlib import Path
from typing import NamedTuple

_ARCHITECTURES = {"AMD64": "x86_64", "ARM64": "aarch64", "arm64": "aarch64"}
_MODEL_NUMBERS = "cpu family", "model", "CPU implementer", "CPU part"
#: How long to wait for another program to close a file.
_SHARING_SECONDS = 5
#: Rough rates of arithmetic, as a part of that of the large cores beside them.
_INTEL_E_SPEED, _SMALL_CORE_SPEED = 0.5, 0.25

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


class Cluster(NamedTuple):
    """The processors that share one second-level cache."""

    processors: frozenset[int]
    #: Fewer than the processors, if a core runs several threads.
    cores: int
    l2_size: int
    #: Of a core. Only its ratio to those of other clusters means anything.
    speed: float


def clusters() -> list[Cluster]:
    """The list is empty if the system does not say."""
    if sys.platform == "win32":
        return _windows_clusters(_processor_records())
    return _apple_clusters() if sys.platform == "darwin" else _linux_clusters(Path("/sys/devices"))


def allowed(processors: Set[int]) -> Set[int]:
    """Those on which this process may run."""
    if sys.platform == "win32":
        return processors & _windows_affinity()
    return processors & os.sched_getaffinity(0) if sys.platform == "linux" else processors


def _linux_clusters(devices: Path) -> list[Cluster]:
    def read(name: str) -> str:
        try:
            with open(f"{devices}/{name}", "rb", buffering=0) as file:
                return file.read().decode().strip()
        except OSError:
            return ""

    def listed(name: str) -> frozenset[int]:
        spans = (span.split("-") for span in read(name).split(",") if span)
        return frozenset(n for ends in spans for n in range(int(ends[0]), int(ends[-1]) + 1))

    found: list[Cluster] = []
    left, efficient = set(listed("system/cpu/online")), listed("cpu_atom/cpus")
    while left:
        first = min(left)
        place = f"system/cpu/cpu{first}"
        siblings = listed(f"{place}/topology/thread_siblings_list") | {first}
        processors = listed(f"{place}/cache/index2/shared_cpu_list") | siblings
        size = int(read(f"{place}/cache/index2/size").rstrip("K") or 0) << 10
        if not efficient:
            speed = float(read(f"{place}/cpu_capacity") or 1)
        elif first in efficient:  # Intel's low-power cores are those without the third level.
            speed = _INTEL_E_SPEED if read(f"{place}/cache/index3/size") else _SMALL_CORE_SPEED
        else:
            speed = 1
        found.append(Cluster(processors, len(processors) // len(siblings), size, speed))
        left -= processors
    return found


def _apple_clusters() -> list[Cluster]:
    """Level 0 has the fastest cores. Nothing here says which processors those are."""

    def number(name: str) -> int:
        return int.from_bytes(_sysctl(f"hw.{name}"), sys.byteorder)

    found: list[Cluster] = []
    for level in range(number("nperflevels")):
        names = "logicalcpu", "physicalcpu", "cpusperl2", "l2cachesize"
        count, cores, sharing, size = (number(f"perflevel{level}.{name}") for name in names)
        first, sharing = sum(len(cluster.processors) for cluster in found), max(sharing, 1)
        for start in range(first, first + count, sharing):
            processors = frozenset(range(start, min(start + sharing, first + count)))
            is_small = _sysctl(f"hw.perflevel{level}.name").startswith(b"Efficiency")
            speed = _SMALL_CORE_SPEED if is_small else 1
            found.append(Cluster(processors, max(len(processors) * cores // count, 1), size, speed))
    return found


def _windows_clusters(records: bytes) -> list[Cluster]:
    """Beside cores with caches of their own, those that share one are Intel's E cores."""
    # A SYSTEM_LOGICAL_PROCESSOR_INFORMATION's mask and relation, and a cache's level and size.
    parsed, core, cache = list(struct.iter_unpack("<QI4xB3xI8x", records)), 0, 2
    cores = [mask for mask, relation, _, _ in parsed if relation == core]
    found = [
        Cluster(_set_bits(mask), sum(bool(mask & own) for own in cores) or 1, size, 1)
        for mask, relation, level, size in parsed
        if (relation, level) == (cache, 2)
    ]
    is_hybrid = any(cluster.cores == 1 for cluster in found)
    return [x._replace(speed=_INTEL_E_SPEED) if is_hybrid and x.cores > 1 else x for x in found]


def _set_bits(mask: int) -> frozenset[int]:
    return frozenset(bit for bit in range(mask.bit_length()) if mask >> bit & 1)


def _sysctl(name: str) -> bytes:
    """Empty if macOS does not know the name."""
    answer, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), answer, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if failed else answer.raw[: size.value]


if sys.platform == "win32":
    _kernel32 = ctypes.WinDLL("kernel32")

    def _processor_records() -> bytes:
        records, size = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32(1 << 16)
        is_filled = _kernel32.GetLogicalProcessorInformation(records, ctypes.byref(size))
        return records.raw[: size.value] if is_filled else b""

    def _windows_affinity() -> frozenset[int]:
        this_process, own, every = ctypes.c_void_p(-1), ctypes.c_size_t(), ctypes.c_size_t()
        _kernel32.GetProcessAffinityMask(this_process, ctypes.byref(own), ctypes.byref(every))
        return _set_bits(own.value)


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


def use_utf8_output() -> None:
    """Windows gives a pipe or a file a code page that lacks most letters."""
    if sys.platform == "win32":
        for stream in sys.stdout, sys.stderr:
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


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
