"""Nearest resizing picks the very pixel that each source's float32 arithmetic picks."""

import numpy as np
import pytest
from tflite_models import Model, litert

import xgraph as xg

#: Each has a result that lies on a border between pixels, where the arithmetics disagree.
SIZES = [(62, 224), (14, 46), (26, 22), (2, 82), (3, 123), (30, 58), (1, 5), (7, 1), (2, 83)]


def ramp(width):
    return np.arange(width, dtype=np.float32).reshape(1, 1, width, 1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_default_is_pytorchs(device, dynamic):
    torch = pytest.importorskip("torch")
    for source, target in SIZES:
        b = xg.Builder()
        x = b.input("x", (1, 1, "w" if dynamic else source, 1))
        b.output("sized", x.resize_nearest((1, target)))
        b.output("scaled", x.resize_nearest((1, int(source * 3.3)), scale=(1, 3.3)))
        image = torch.from_numpy(ramp(source)).permute(0, 3, 1, 2)
        options = {"size": (1, target)}, {"scale_factor": (1, 3.3)}
        for actual, option in zip(device(b.build())(ramp(source)), options, strict=True):
            wanted = torch.nn.functional.interpolate(image, **option)
            assert actual.ravel().tolist() == wanted.ravel().tolist()


@pytest.mark.parametrize(("corners", "centers"), [(0, 0), (0, 1), (1, 0)])
def test_tflite_models_pick_what_litert_picks(corners, centers):
    for source, target in [*SIZES, *np.random.default_rng(0).integers(1, 99, (40, 2)).tolist()]:
        m, flags = Model(), {"align_corners": corners, "half_pixel_centers": centers}
        operands = m.input(ramp(source)), [1, target]
        data = m.to_bytes(
            m.op("RESIZE_NEAREST_NEIGHBOR", *operands, options="ResizeNearestNeighbor", **flags)
        )
        actual = xg.Session(xg.load(data), device="reference")(*m.arrays)
        np.testing.assert_array_equal(actual, litert(data, m.arrays)[0])


def test_a_saved_node_without_an_arithmetic_keeps_its_pixels():
    graph = xg.load("""xgraph 1
x: float32[1, 1, 62, 1] = input('x', id=0)
y: float32[1, 1, 224, 1] = resize(x, size=[1, 224], scale=[0.0, 0.0], mode='floor', coordinates='asymmetric')
output('y', y, id=1)
""")  # noqa: E501
    assert xg.Session(graph)(ramp(62))[0, 0, 112, 0] == 31
