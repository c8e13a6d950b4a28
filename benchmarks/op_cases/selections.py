"""Sorts, searches and boxes."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import xgraph as xg
from benchmarks.case import Case, normal
from benchmarks.peer_files import Node

# The elements to sort, the scores to choose from, and how many to choose.
SIZES = {"small": (1000, 1000, 5), "large": (1_000_000, 24_000, 300)}


def _top_k(k: int, x: np.ndarray) -> np.ndarray:
    best = np.argpartition(x, -k)[-k:]
    return x[best[np.argsort(-x[best])]]


def cases(length: int, scores: int, k: int) -> Iterator[Case]:
    x = normal(length)
    for name, rows in ("sort", x), ("sort of short rows", x.reshape(-1, 20)):
        yield Case(name, [rows], xg.Value.sort, numpy=np.sort)
    distinct = np.argsort(x).astype(np.float32)
    yield Case("argsort", [distinct], xg.Value.argsort, numpy=np.argsort)
    best = Node("TopK", 0, np.int64([k]))
    yield Case(
        "top_k", [normal(scores)], lambda x: x.top_k(k)[0], numpy=partial(_top_k, k), onnx=best
    )
    yield Case("flatnonzero", [x > 0], xg.Value.flatnonzero, numpy=np.flatnonzero, onnx=False)

    corners = normal(1, scores, 2) * 10
    boxes = np.concatenate([corners, corners + abs(normal(1, scores, 2)) * 10 + 1], -1)
    yield Case(
        "non_max_suppression",
        [boxes, normal(1, 1, scores)],
        lambda boxes, scores: boxes.non_max_suppression(scores, score_threshold=1, max_boxes=k),
        onnx=Node("NonMaxSuppression", 0, 1, np.int64([k]), np.float32([0.5]), np.float32([1])),
    )
    regions = boxes[0, :k] + 25
    yield Case(
        "roi_align",
        [normal(1, 50, 50, 67)],
        lambda x: x.roi_align(regions, 7, samples=2),
        images=True,
    )
