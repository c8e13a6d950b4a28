"""Arrays of other libraries, as constants and as inputs."""

import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from sketch import graph_of

import xgraph as xg


def dlpack(array):
    return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)


def torch_bfloat16(array):
    """What we use of PyTorch's tensor, which is too large a dependency for the tests."""
    return SimpleNamespace(dtype="torch.bfloat16", view=array.view)


@pytest.mark.parametrize(
    ("wrap", "dtype"),
    [(memoryview, np.float32), (dlpack, np.float32), (torch_bfloat16, ml_dtypes.bfloat16)],
)
def test_constants_are_copied_and_inputs_are_not(wrap, dtype, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(int16=np.int16))
    x, y = np.array([1, 2, 3], dtype), np.zeros(3, dtype)
    session = xg.Session(graph_of(lambda value: value * wrap(x), x))
    step = session.bind({"x0": wrap(x)}, {"y0": wrap(y)})
    x[:] = 10
    step()
    assert y.tolist() == session(wrap(x)).tolist() == [10, 20, 30]


def test_a_container_that_will_not_convert_is_explained():
    class NeedsGradient:
        def __array__(self, dtype=None, copy=None):
            raise RuntimeError("use detach()")

    session = xg.Session(graph_of(abs, np.ones(3, "f")))
    for use in xg.Builder().constant, session:
        with pytest.raises(xg.Error, match=r"NeedsGradient.*use detach"):
            use(NeedsGradient())
