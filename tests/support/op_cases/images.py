"""Pooling and resizing."""

import numpy as np
from sketch import DTYPES, FLOATS, QUANTIZED

from op_cases.products import WINDOWS
from op_cases.table import TAILS, cases

POOLS = ["max_pool2d", "avg_pool2d"]
COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


@cases(*WINDOWS, (3, {"stride": 3, "padding": 1, "ceil_mode": True}), op=POOLS)
def pool(t, kernel, options, op):
    return getattr(t.input((2, 11, 13, 19), span=(-3, 1)), op)(kernel, **{"stride": 1, **options})


@cases(op=POOLS, dtype=FLOATS + QUANTIZED)
def pool_types(t, op, dtype):
    pool = getattr(t.input((2, 11, 13, 35), dtype), op)
    return [pool(2), pool(3, stride=2, padding=1, quant=t.quant(dtype))]


@cases(ceil_mode=[False, True], dtype=["float32", "quint8"])
def pool_counting_padding(t, ceil_mode, dtype):
    x = t.input((2, 10, 12, 5), dtype)
    return x.avg_pool2d(3, stride=2, padding=1, ceil_mode=ceil_mode, count_include_pad=True)


@cases(op=POOLS, dtype=["float32", "qint8"])
def pool_tails(t, op, dtype):
    return [getattr(t.input((1, 4, 5, n), dtype), op)(3, stride=2, padding=1) for n in TAILS]


@cases(op=POOLS, dtype=["float32", "qint8"])
def large_pool(t, op, dtype):
    return getattr(t.input((1, 112, 112, 64), dtype), op)(3, stride=2, padding=1)


@cases(shape=[(1, 7, 7, 1280), (3, 56, 56, 35), (2, 1, 1, 3)], dtype=["float32", "float16"])
def global_pool(t, shape, dtype):
    return t.input(shape, dtype, (-1, 2)).global_avg_pool2d(keepdims=True)


@cases(dtype=["qint8", "quint8"], channels=[3, 64, 83], padding=[1, 4])
def max_pool_of_bytes(t, dtype, channels, padding):
    """The wider padding makes windows that hold nothing else."""
    return t.input((2, 9, 7, channels), dtype).max_pool2d(3, stride=2, padding=padding)


@cases(kernel=[2, (3, 2)], padding=["valid", "same"])
def argmax_pool(t, kernel, padding):
    maxima, positions = t.input((2, 7, 9, 5)).argmax_pool2d(kernel, padding=padding)
    return [maxima, positions, maxima.unpool2d(positions, kernel)]


SIZES = [(14, 18), (3, 4), (1, 1), (7, 9), (20, 5)]


@cases(coordinates=COORDINATES)
def resize_bilinear(t, coordinates):
    x = t.input((2, 7, 9, 19))
    scaled = x.resize_bilinear((11, 6), scale=(1.7, 0.7), coordinates=coordinates)
    return [scaled, *(x.resize_bilinear(size, coordinates=coordinates) for size in SIZES)]


@cases(coordinates=COORDINATES, rounding=ROUNDINGS)
def resize_nearest(t, coordinates, rounding):
    x = t.input((2, 7, 9, 3))
    return [x.resize_nearest(size, coordinates=coordinates, rounding=rounding) for size in SIZES]


@cases(op=["resize_nearest"], dtype=DTYPES + QUANTIZED)
@cases(op=["resize_bilinear"], dtype=FLOATS + QUANTIZED)
def resize_types(t, op, dtype):
    return getattr(t.input((2, 5, 6, 35), dtype), op)((9, 13))


@cases(
    op=["resize_bilinear", "resize_nearest"], shape=[(1, 60, 70, 33), (1, 1, 1, 3), (1, 2, 3001, 1)]
)
def large_resize(t, op, shape):
    return getattr(t.input(shape), op)((121, 139))


@cases()
def resize_keeps_infinities_in_place(t):
    x = t.data((1, 4, 4, 2))
    x[0, 1, 1] = np.inf, np.nan
    return t.feed(x).resize_bilinear((7, 7), coordinates="align_corners")
