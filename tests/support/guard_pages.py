"""Arrays next to memory that cannot be touched, so that a stray read or write faults."""

import ctypes
import mmap

import numpy as np

_PAGE, _PROT_NONE = mmap.PAGESIZE, 0
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(array, at_end=True):
    """A copy that ends right before such a page, or starts right after one."""
    room = -(-array.nbytes // _PAGE) * _PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * _PAGE), np.uint8)
    for offset in 0, _PAGE + room:
        assert _mprotect(memory.ctypes.data + offset, _PAGE, _PROT_NONE) == 0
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
