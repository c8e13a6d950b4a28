"""Suppression, pooling inside boxes and searches give what ONNX Runtime gives."""

import numpy as np
import pytest
from devices import CPUS, REFERENCE
from onnx_models import check, load, model, normal

import xgraph as xg


def boxes_of(*shape, centered=False):
    """On a coarse grid, so that some overlaps are just the threshold and some boxes are empty."""
    corners, sides = np.rint(normal(*shape, 2) * 2), np.rint(normal(*shape, 2, seed=1) * 3)
    return np.concatenate([corners, sides if centered else corners + sides], -1)


@pytest.mark.parametrize("centered", [False, True])
def test_non_max_suppression(device, centered):
    proto = model(
        "(float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most, float iou, float[1] least)"
        " => (int64 y)",
        f"y = NonMaxSuppression <center_point_box={centered:d}> (boxes, scores, most, iou, least)",
    )
    settings = [(70, 1 << 62, 0.25, -1), (90, 5, 0, 0.5), (80, 9, 0.5, 99), (70, 0, 1, 0)]
    runs = [
        [boxes_of(2, n, centered=centered), np.rint(normal(2, 3, n) * 4) / 4, *numbers]
        for n, most, iou, least in settings
        for numbers in [(np.int64([most]), np.array(iou, np.float32), np.float32([least]))]
    ]
    check(proto, *runs, device=device)


@pytest.mark.parametrize("device", CPUS, ids=str)
def test_few_of_many_boxes_are_kept(device):
    """The CPU tries the best scores first. With an `iou` of 0, those run out."""
    proto = model(
        "(float[1, n, 4] boxes, float[1, 2, n] scores, float iou) => (int64 y)",
        "y = NonMaxSuppression(boxes, scores, most, iou)",
        most=[30],
    )
    boxes, scores = boxes_of(1, 3000), normal(1, 2, 3000)
    boxes[..., 2:] = boxes[..., :2] + abs(boxes[..., 2:]) + 1
    kinds = scores, np.rint(scores), np.exp(9 * scores), np.where(scores > 0, np.inf, scores)
    runs = [[boxes, x, np.array(iou, np.float32)] for x in kinds for iou in (0, 0.5)]
    check(proto, *runs, device=device)


@pytest.mark.parametrize("device", CPUS, ids=str)
@pytest.mark.parametrize("middle", [3, -5])
def test_soft_suppression_of_many_boxes(device, middle):
    b, arrays = xg.Builder(), (boxes_of(2000), normal(2000) + middle)
    boxes, scores = b.input("boxes", (2000, 4)), b.input("scores", (2000,))
    kept = boxes.non_max_suppression(scores, 1, max_boxes=20, soft_sigma=0.1)
    graph = b.output("kept", kept).build()
    np.testing.assert_array_equal(device(graph)(*arrays), REFERENCE(graph)(*arrays))


def test_without_a_threshold_every_score_counts(device):
    proto = model(
        "(float[1, n, 4] boxes, float[1, 1, n] scores) => (int64 y)",
        "y = NonMaxSuppression(boxes, scores, most, iou)",
        most=[9],
        iou=[0.5],
    )
    check(proto, [boxes_of(1, 3), np.float32([[[-np.inf, 1, np.inf]]])], device=device)


def test_many_boxes_are_all_kept(native_device):
    """More turns than one dispatch may take."""
    b, count = xg.Builder(), 1500
    corners = b.arange(count).astype(np.float32)[:, None] + np.float32([0, 0, 1, 1])
    kept = corners.non_max_suppression(b.input("scores", (count,)))
    scores = normal(count)
    result = native_device(b.output("kept", kept).build())(scores)
    np.testing.assert_array_equal(result, np.argsort(-scores, kind="stable"))


@pytest.mark.parametrize(
    ("mode", "samples", "coordinates"),
    [("avg", 0, "half_pixel"), ("avg", 3, "output_half_pixel"), ("max", 0, "output_half_pixel")],
)
def test_roi_align(device, mode, samples, coordinates):
    proto = model(
        "(float[b, 5, h, w] x, float[n, 4] boxes, int64[n] images) => (float y)",
        f'y = RoiAlign <mode = "{mode}", sampling_ratio = {samples}, spatial_scale = 0.5,'
        f' output_height = 2, output_width = 3, coordinate_transformation_mode = "{coordinates}">'
        " (x, boxes, images)",
    )
    corners, images = normal(12, 2) * 9, np.arange(12) % 2
    boxes = np.concatenate([corners, corners + abs(normal(12, 2, seed=1)) ** 3 * 20], -1)
    x = normal(2, 5, 9, 7)
    check(proto, [x, boxes, images], [x, boxes[:0], images[:0]], device=device)
    with pytest.raises(xg.Error, match="out of range"):
        device(load(proto))(x, boxes, images + 1)


def test_searches(device):
    proto = model(
        "(int64[n, 3] x, bool[m] wanted) => (int64 a, int64 b, int64 c, int64 d, int64 e, int64 f)",
        "a = NonZero(x) b = Compress <axis = 0> (x, wanted)"
        " c, d, e, f = Unique <axis = 0, sorted = 0> (x)",
    )
    x = np.rint(normal(40, 3) * 0.7).astype(np.int64) << 33
    check(proto, [x, normal(30) > 0], device=device)
