"""Sorts, searches and boxes."""

import numpy as np
from sketch import DTYPES, QUANTIZED

from op_cases.table import cases


def _sorts(x, axis=-1):
    ways = [(op, down) for op in (x.sort, x.argsort) for down in (False, True)]
    return [op(axis, descending=down) for op, down in ways]


@cases(dtype=[*DTYPES, *QUANTIZED])
def sort_types(t, dtype):
    x = t.input((3, 37), dtype)
    return [x.sort(0), x.argsort(descending=True), *x.top_k(5)]


@cases(length=[1, 70, 700], span=[5, 2**62])
def sort_wide(t, length, span):
    x = t.data((2, length), "int64", (-span, span))
    x[1, ::9], x[1, 3::9] = -(2**63), 2**63 - 1
    return _sorts(t.feed(x))


@cases(length=[0, 1, 17, 700])
def sort_lengths(t, length):
    return _sorts(t.input((2, length)).rint())


@cases((0, True), (1, False), (64, False), (300, True))
def top_k(t, k, largest):
    x = t.input((2400, 2), span=(-99, 99)).rint()
    return x.top_k(k, 0, largest=largest)


@cases((0, 1), (1, 50), (37, 50), (3000, 50))
def flatnonzero(t, length, size):
    return t.input((length,), "bool").flatnonzero(size=size)


def random_boxes(t, *shape, reach=10):
    corners = t.data((*shape, 2), span=(0, reach))
    return t.feed(np.concatenate([corners, corners + t.data((*shape, 2), span=(-4, 6))], -1))


@cases((0, 0), (1, 0), (17, 0.5), (300, 0), (300, 0.5))
def non_max_suppression(t, count, soft_sigma):
    scores, settings = t.input((2, 3, count), span=(0, 1)), t.feed(np.float32([0.3, 0.2]))
    return random_boxes(t, 2, count).non_max_suppression(
        scores, settings[0], score_threshold=settings[1], max_boxes=40, soft_sigma=soft_sigma,
        padded=True,
    )  # fmt: skip


@cases()
def non_max_suppression_beyond_scratch(t):
    boxes = random_boxes(t, 33_000, reach=100)
    return boxes.non_max_suppression(t.input((33_000,)), max_boxes=9, padded=True)


@cases(("avg", 0, True), ("avg", 2, False), ("max", 0, False), ("max", 2, True))
def roi_align(t, mode, samples, aligned):
    x, images = t.input((2, 9, 7, 21)), t.feed(np.int32([1, 0, -1, 1, 0]))
    return x.roi_align(
        random_boxes(t, 5) * 1.5 - 3, (2, 3), batch_indices=images, scale=0.75, samples=samples,
        mode=mode, aligned=aligned,
    )  # fmt: skip


@cases()
def roi_align_of_huge_boxes(t):
    boxes = np.float32([[0, 0, 260, 270], [-3000, -900, 4000, 500], [np.nan, 0, 1, 1]])
    return t.input((1, 270, 260, 1), span=(1, 2)).roi_align(t.feed(boxes), 1)
