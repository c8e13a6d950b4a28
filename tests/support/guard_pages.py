"""Arrays next to memory that cannot be touched, so that a stray read or write faults."""

import ctypes
import mmap
import sys

import numpy as np

_PAGE = mmap.PAGESIZE


def _forbid(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(_PAGE)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(*page, no_access, ctypes.byref(before))
    else:
        assert ctypes.pythonapi.mprotect(*page, 0) == 0


def guarded(array, at_end=True):
    """A copy that ends right before such a page, or starts right after one."""
    room = -(-array.nbytes // _PAGE) * _PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * _PAGE), np.uint8)
    for offset in 0, _PAGE + room:
        _forbid(memory.ctypes.data + offset)
    start = _PAGE + (room - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_guarded(session, graph, arrays, like, at_end=True):
    """Runs from and into guarded arrays. Each output starts as the bitwise opposite of `like`."""
    opposites = [(~a.reshape(-1).view(np.uint8)).view(a.dtype).reshape(a.shape) for a in like]
    inputs, outputs = (
        {port.name: guarded(array, at_end) for port, array in zip(ports, data, strict=True)}
        for ports, data in ((graph.inputs, arrays), (graph.outputs, opposites))
    )
    session.bind(inputs, outputs)()
    return list(outputs.values())
