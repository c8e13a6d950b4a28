"""Arrays of other libraries, as constants and as inputs."""

import ctypes
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from sketch import graph_of

import xgraph as xg


def dlpack(array):
    return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)


def bfloat16_dlpack(array, versioned=True):
    """NumPy exports the bits, and the description is corrected by the layout of dlpack.h."""

    class Tensor(ctypes.Structure):
        _fields_ = (
            *[(name, ctypes.c_uint64) for name in ("version", "context", "deleter", "flags")]
            * versioned,
            ("data", ctypes.c_void_p),
            ("device", ctypes.c_int32 * 2),
            ("ndim", ctypes.c_int32),
            ("code", ctypes.c_uint8),
        )

    def export(max_version=None, **_):
        capsule = array.view(np.uint16).__dlpack__(max_version=max_version if versioned else None)
        get = ctypes.pythonapi["PyCapsule_GetPointer"]
        get.restype = ctypes.POINTER(Tensor)
        get(ctypes.py_object(capsule), b"dltensor" + b"_versioned" * versioned).contents.code = 4
        return capsule

    return SimpleNamespace(__dlpack__=export)


def like_torch(array):
    """PyTorch itself is too large a dependency for the tests."""
    refuse = mock.Mock(side_effect=TypeError("Got unsupported ScalarType BFloat16"))
    return SimpleNamespace(dtype="torch.bfloat16", __array__=refuse, **vars(bfloat16_dlpack(array)))


@pytest.mark.parametrize(
    ("wrap", "dtype"),
    [
        (memoryview, np.float32),
        (dlpack, np.float32),
        (bfloat16_dlpack, ml_dtypes.bfloat16),
        (like_torch, ml_dtypes.bfloat16),
    ],
)
def test_constants_are_copied_and_inputs_are_not(wrap, dtype):
    x, y = np.array([1, 2, 3], dtype), np.zeros(3, dtype)
    session = xg.Session(graph_of(lambda value: value * wrap(x), x))
    step = session.bind({"x0": wrap(x)}, {"y0": wrap(y)})
    x[:] = 10
    step()
    assert y.tolist() == session(wrap(x)).tolist() == [10, 20, 30]


def test_bfloat16_is_read_from_the_first_version_of_dlpack():
    x = np.array([1, 2, 3, 4], ml_dtypes.bfloat16)
    session = xg.Session(graph_of(lambda value: -value, x[:2]))
    assert session(bfloat16_dlpack(x[::2], versioned=False)).tolist() == [-1, -3]


def test_other_types_of_16_bits_are_not_taken_for_bfloat16():
    session = xg.Session(graph_of(abs, np.ones(2, ml_dtypes.bfloat16)))
    with pytest.raises(xg.Error, match="uint16 could lose"):
        session(dlpack(np.ones(2, np.uint16)))


def test_a_container_that_will_not_convert_is_explained():
    class NeedsGradient:
        def __array__(self, dtype=None, copy=None):
            raise RuntimeError("use detach()")

    session = xg.Session(graph_of(abs, np.ones(3, "f")))
    for use in xg.Builder().constant, session:
        with pytest.raises(xg.Error, match=r"NeedsGradient.*use detach"):
            use(NeedsGradient())
