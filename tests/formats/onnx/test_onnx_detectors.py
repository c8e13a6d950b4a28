"""Small detectors with their post-processing, in the forms that their exporters write."""

import numpy as np
from onnx_models import check_some, model, normal, weights

CLASSES = 3
HEAD = """
    features = Conv <strides = [4, 4], pads = [1, 1, 1, 1]> (image, stem)
    columns = Reshape(features, anchors)
    rows = Transpose(columns)
    corners, sides, logits = Split <axis = 1> (rows, parts)
    extents = Exp(sides)
    ends = Add(corners, extents)
    boxes = Concat <axis = 1> (corners, ends)
    scores = Sigmoid(logits)
"""


def check_detector(device, outputs, post_processing, **constants):
    network = model(
        f"(float[1, 3, height, width] image) => ({outputs})",
        HEAD + post_processing,
        stem=weights(4 + CLASSES, 3, 3, 3),
        anchors=[4 + CLASSES, -1],
        parts=[2, 2, CLASSES],
        first=[0],
        second=[1],
        two=2,
        leading=[0, 1],
        most=[8],
        overlap=[0.3],
        threshold=0.7,
        **constants,
    )
    # The faint image has no boxes at all.
    images = normal(1, 3, 24, 32), normal(1, 3, 24, 32) / 100, normal(1, 3, 9, 13)
    check_some(network, [[image] for image in images], device, sampled=2)


def test_suppression_fills_a_table_of_fixed_size(device):
    """As in YOLO11."""
    check_detector(
        device,
        "float table",
        """
        best = ReduceMax <keepdims = 0> (scores, second)
        confident = Greater(best, threshold)
        found = NonZero(confident)
        places = Transpose(found)
        candidates = GatherND(boxes, places)
        confidences = GatherND(best, places)
        batched_boxes = Unsqueeze(candidates, first)
        batched_scores = Unsqueeze(confidences, leading)
        triples = NonMaxSuppression(batched_boxes, batched_scores, all, overlap)
        survivors = Gather <axis = 1> (triples, two)
        kept = Slice(survivors, first, most)
        detections = Gather(candidates, kept)
        count = Shape <end = 1> (detections)
        spare = Sub(most, count)
        pads = Concat <axis = 0> (first, first, spare, first)
        padded = Pad(detections, pads)
        table = Reshape(padded, table_shape)
        """,
        all=[np.iinfo(np.int64).max],
        table_shape=[1, 8, 4],
    )


def test_two_rounds_of_top_k_need_no_suppression(device):
    """As in YOLO26."""
    check_detector(
        device,
        "float detections, float confidences, int64 labels",
        """
        best = ReduceMax <keepdims = 0> (scores, second)
        unused, places = TopK(best, most)
        candidates = Gather(scores, places)
        pairs = Reshape(candidates, flat)
        confidences, winners = TopK(pairs, most)
        labels = Mod(winners, classes)
        among = Div(winners, classes)
        kept = GatherElements(places, among)
        detections = Gather(boxes, kept)
        """,
        flat=[-1],
        classes=CLASSES,
    )


def test_each_class_finds_its_own_count_of_boxes(device):
    """As in torchvision's SSD, which also skips suppression when no box is left."""
    each_class = "".join(
        f"""
        scores{c} = Gather <axis = 1> (scores, class{c})
        confident{c} = Greater(scores{c}, threshold)
        found{c} = NonZero(confident{c})
        places{c} = Transpose(found{c})
        passed{c} = GatherND(scores{c}, places{c})
        found_again{c} = NonZero(confident{c})
        places_again{c} = Transpose(found_again{c})
        passed_boxes{c} = GatherND(boxes, places_again{c})
        count{c} = Shape(passed{c})
        limits{c} = Concat <axis = 0> (most, count{c})
        k{c} = ReduceMin(limits{c})
        top{c}, order{c} = TopK(passed{c}, k{c})
        top_boxes{c} = Gather(passed_boxes{c}, order{c})
        """
        for c in range(CLASSES)
    )
    check_detector(
        device,
        "float detections, float confidences",
        each_class
        + """
        candidates = Concat <axis = 0> (top_boxes0, top_boxes1, top_boxes2)
        tops = Concat <axis = 0> (top0, top1, top2)
        size = Size(candidates)
        is_empty = Equal(size, class0)
        survivors = If <
            then_branch = none () => (int64 nothing) { nothing = Identity(no_places) },
            else_branch = some () => (int64 chosen) {
                batched_boxes = Unsqueeze(candidates, first)
                batched_scores = Unsqueeze(tops, leading)
                triples = NonMaxSuppression(batched_boxes, batched_scores, most, overlap)
                chosen = Gather <axis = 1> (triples, two)
            }
        > (is_empty)
        detections = Gather(candidates, survivors)
        confidences = Gather(tops, survivors)
        """,
        no_places=np.zeros(0, np.int64),
        **{f"class{c}": c for c in range(CLASSES)},
    )
