"""xgraph.h through ctypes, and a way to build C programs against the installed library."""

import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile
from ctypes import POINTER, byref, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

import xgraph as xg
from xgraph.ir import dtypes

DTYPES = [None, "float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool"]
STATUSES = """
    OK BAD_ARGUMENT CANNOT_READ DAMAGED UNSUPPORTED BAD_SIZE OUT_OF_MEMORY RUN_FAILED DEVICE_FAILED
    STOPPED
""".split()  # noqa: SIM905

needs_cc = pytest.mark.skipif(
    sys.platform == "win32" or not shutil.which("cc"), reason="needs a C compiler"
)


def build(source, executable, *options):
    folder = xg.get_library_dir()
    linking = f"-L{folder}", f"-Wl,-rpath,{folder}", "-lxgraph"
    command = ["cc", "-Wall", "-Werror", f"-I{xg.get_include()}", *options, source, *linking]
    subprocess.run([*command, "-o", executable], check=True)
    return executable


def _struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Shape, ShouldStop = c_int64 * 8, ctypes.CFUNCTYPE(c_bool, c_void_p)
Tensor = _struct(dtype=c_int, rank=c_int, shape=_Shape, data=c_void_p, size=c_size_t, owned=c_bool)
Options = _struct(threads=c_int, gpu=c_int, should_stop=ShouldStop, argument=c_void_p)
_Port = _struct(
    name=c_char_p,
    dtype=c_int,
    rank=c_int,
    shape=_Shape,
    size_names=c_char_p * 8,
    scale=c_float,
    zero_point=c_int,
)
_Description = _struct(
    device=c_char_p,
    **{f"{kind}_count": c_size_t for kind in ("input", "output", "state", "range")},
    **dict.fromkeys(("inputs", "outputs", "states"), POINTER(_Port)),
    ranges=POINTER(_struct(name=c_char_p, least=c_int64, greatest=c_int64)),
)


@functools.cache
def library():
    files = Path(xg.get_library_dir()).glob("*xgraph.*")
    (path,) = (path for path in files if path.suffix in (".so", ".dylib", ".dll"))
    loaded = ctypes.CDLL(str(path))
    loaded.xgraph_error.restype, loaded.xgraph_describe.restype = c_char_p, POINTER(_Description)
    return loaded


class Failure(Exception):
    """Its text starts with the status."""


def call(name, *arguments):
    if status := getattr(library(), f"xgraph_{name}")(*arguments):
        raise Failure(f"{STATUSES[status]}: {library().xgraph_error().decode(errors='replace')}")


def tensor(array):
    """It does not keep the array alive."""
    if array is None:
        return Tensor()
    kind = DTYPES.index(array.dtype.name)
    return Tensor(kind, array.ndim, _Shape(*array.shape), array.ctypes.data, array.nbytes)


def listed(tensors):
    """The two arguments for a list of tensors."""
    return (Tensor * len(tensors))(*tensors), c_size_t(len(tensors))


def _filled(name, count, *arguments):
    """The arrays that a function writes to its last two arguments."""
    tensors, size = listed([Tensor()] * count)
    try:
        call(name, *arguments, tensors, size)
        arrays = [np.empty(x.shape[: x.rank], dtypes.BY_NAME[DTYPES[x.dtype]]) for x in tensors]
        for array, given in zip(arrays, tensors, strict=True):
            ctypes.memmove(array.ctypes.data, given.data, array.nbytes)
        return arrays
    finally:
        for given in tensors:
            library().xgraph_free_tensor(byref(given))


class Program:
    def __init__(self, source, **options):
        """From a path or from bytes."""
        self.handle, self._options = c_void_p(), Options(**options)
        self._free = library().xgraph_free
        if isinstance(source, Path):
            call("load", bytes(source), byref(self._options), byref(self.handle))
        else:
            size = c_size_t(len(source))
            call("load_bytes", bytes(source), size, byref(self._options), byref(self.handle))
        self.about = library().xgraph_describe(self.handle).contents

    def __call__(self, *arrays, state=None):
        arrays = [np.require(array, requirements="CA") for array in arrays]
        inputs = listed(list(map(tensor, arrays)))
        return _filled("run", self.about.output_count, self.handle, state and state.handle, *inputs)

    def new_state(self):
        return State("new_state", self.handle, self.about.state_count)

    def __del__(self):
        self._free(self.handle)


class State:
    def __init__(self, maker, source, count):
        self.handle, self._count, self._free = c_void_p(), count, library().xgraph_free_state
        call(maker, source, byref(self.handle))

    def copy(self):
        return State("copy_state", self.handle, self._count)

    def reset(self):
        call("reset_state", self.handle)

    def size(self, name):
        call("state_size", self.handle, name.encode(), byref(size := c_int64()))
        return size.value

    def truncate(self, name, size):
        call("truncate_state", self.handle, name.encode(), c_int64(size))

    def read(self):
        return _filled("read_state", self._count, self.handle)

    def write(self, *arrays):
        call("write_state", self.handle, *listed(list(map(tensor, arrays))))

    def __del__(self):
        self._free(self.handle)


def compiled_bytes(graph, **options):
    with tempfile.TemporaryDirectory() as folder:
        xg.compile(graph, path := Path(folder) / "program.xgp", **options)
        return path.read_bytes()


def compiled(graph, **options):
    return Program(compiled_bytes(graph, **options))
