"""TorchVision's operators, on boxes whose results can be worked out by hand."""

import numpy as np
from sketch import evaluate

import xgraph as xg
from xgraph.formats import aten


def run(name, arrays, *settings):
    def call(*values):
        (rule,) = aten.rules_for(name)
        return rule.call([*values, *settings], {}, lambda _, argument: argument)

    return evaluate(xg.Session, call, *arrays)


def test_nms_takes_a_box_with_crossed_corners_as_empty():
    boxes = np.float32([[0, 0, 4, 4], [0, 1, 4, 4], [4, 4, 0, 0], [0, 2, 4, 4]])
    kept = run("torchvision.nms.default", [boxes, np.float32([4, 3, 2, 1])], 0.5)
    assert kept.tolist() == [0, 2, 3]


def test_roi_align_of_a_ramp_gives_the_centers_of_the_bins():
    x = np.float32([0, 100]).reshape(2, 1, 1, 1) + np.arange(64, dtype=np.float32).reshape(8, 8)
    boxes = np.float32([[1, 2, 4, 10, 8]])
    pooled = run("torchvision.roi_align.default", [x, boxes], 0.5, 1, 2, -1, True)
    np.testing.assert_allclose(pooled, [[[[121.5, 123.5]]]])
