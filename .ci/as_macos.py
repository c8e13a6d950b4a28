"""Runs pytest with what macOS lacks taken away: `python .ci/as_macos.py PYTEST_ARGUMENT...`."""

import ctypes
import mmap
import os
import sys
from types import SimpleNamespace

LINUX_ONLY = {
    os: ("sched_", "posix_fa", "POSIX_FADV", "memfd_", "O_TMPFILE", "O_DIRECT", "getrandom"),
    mmap: ("MADV_HUGEPAGE", "MADV_NOHUGEPAGE", "MADV_DONTFORK", "MADV_REMOVE", "MAP_POPULATE"),
}
#: As a Mac with one kind of core would answer.
FACTS = {b"machdep.cpu.brand_string": b"Apple M1\0"} | {
    b"hw." + name: number.to_bytes(4, "little")
    for name, number in {
        b"nperflevels": 1,
        b"perflevel0.logicalcpu": os.cpu_count(),
        b"perflevel0.physicalcpu": os.cpu_count(),
        b"perflevel0.cpusperl2": 4,
        b"perflevel0.l2cachesize": 12 << 20,
    }.items()
}


def sysctlbyname(name, answer, size, new, new_size):
    if name not in FACTS:
        return -1
    answer.raw, size._obj.value = FACTS[name], len(FACTS[name])
    return 0


def hide_linux_folders(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(
        ("/proc/", "/sys/")
    ):
        raise FileNotFoundError(arguments[0])


for module, prefixes in LINUX_ONLY.items():
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)
ctypes.CDLL.sysctlbyname = staticmethod(sysctlbyname)
sys.addaudithook(hide_linux_folders)

if __name__ == "__main__":
    import pytest

    from xgraph import system

    # Other packages would look for libraries that are not here.
    system.sys = SimpleNamespace(**{**vars(sys), "platform": "darwin"})
    sys.exit(pytest.main())
