"""Reductions, softmax and normalization."""

import numpy as np
from sketch import DTYPES, FLOATS, NUMBERS, QUANTIZED

from op_cases.table import TAILS, cases
from xgraph.ops.reduction import CUMSUM, SUM

REDUCTIONS = ["sum", "mean", "max", "min", "prod"]
ALONG_ONE_AXIS = ["argmax", "argmin", "cumsum", "cumprod", "cummax", "cummin"]
NORMS = ["softmax", "log_softmax", "layer_norm", "rms_norm"]


def _operand(t, op, shape, dtype="float32"):
    span = (0.9, 1.1) if "prod" in op else (-1, 2)
    return t.input(shape, dtype, span if dtype in FLOATS else None)


@cases(op=REDUCTIONS, axis=[None, (), 0, 1, 3, (1, 2), (0, 2), (1, 3), (0, 1, 2), (2, 3)])
def reduce(t, op, axis):
    x = _operand(t, op, (3, 5, 4, 19))
    return [getattr(x, op)(axis, keepdims=keep) for keep in (False, True)]


@cases(op=["sum", "max", "min", "prod", *ALONG_ONE_AXIS], dtype=NUMBERS)
@cases(op=["mean"], dtype=FLOATS)
@cases(op=["sum_squared", "mean_squared"], dtype=FLOATS)
@cases(op=["any", "all"], dtype=DTYPES)
def reduce_types(t, op, dtype):
    x = _operand(t, op, (5, 3, 37), dtype)
    return [getattr(x, op)(axis) for axis in (0, 1, 2, None)]


@cases(dtype=["int8", "uint8"])
def wrapping_sum(t, dtype):
    """A file may hold this, although the methods widen bytes first."""
    x = t.input((5, 37), dtype)
    return [x.apply(SUM, x, axes=(1,), keepdims=False), x.apply(CUMSUM, x, axis=0)]


@cases(op=["sum", "mean", "max", "min", "sum_squared", "cumsum", "cumprod"], dtype=QUANTIZED)
def quantized_reduce(t, op, dtype):
    x = t.input((5, 7, 37), dtype)
    return [getattr(x, op)(axis, quant=t.quant(dtype, 8)) for axis in (1, 2)]


@cases(dtype=QUANTIZED)
def quantized_reduce_keeping_parameters(t, dtype):
    x = t.input((2, 7, 7, 37), dtype)
    return [x.global_avg_pool2d(), x.max(-1), x.min(1), x.argmax(-1), x.cummax(1)]


@cases(op=["sum", "max", "argmin", "cumsum"], axis=[0, 1])
def reduce_tails(t, op, axis):
    return [getattr(_operand(t, op, (3, n)), op)(axis) for n in TAILS]


@cases(
    ((1_000_003,), 0),
    ((100_003, 3), 0),
    ((100_003, 3), 1),
    ((517, 1031), 0),
    ((517, 1031), 1),
    op=["sum", "mean", "max", "argmax", "cumsum"],
)
def large_reduce(t, shape, axis, op):
    return getattr(_operand(t, op, shape), op)(axis)


@cases(((20_011,), 0), ((3, 1500), 1), ((700, 5), 0), op=["cummax", "cummin", "cumprod"])
def long_running(t, shape, axis, op):
    steps = t.data(shape, span=(-1, 1))
    walk = np.exp(steps / 64) if op == "cumprod" else steps.cumsum(axis) - 20
    return getattr(t.feed(walk), op)(axis)


@cases(columns=[1, 3])
def running_product_within_range(t, columns):
    """Parts of these products overflow, though no result does."""
    x = np.ones((2, 3000, columns), "f")
    x[0, 0], x[0, 1:] = 0, 1000
    x[1] = np.resize([2.0**-100, 2.0**100, 2.0**100, 2.0**-100], 3000)[:, None]
    return t.feed(x).cumprod(1).maximum(2.0**-110).log()


@cases(op=["nanmax", "nanmin"], dtype=FLOATS)
def extremes_without_nan(t, op, dtype):
    x = t.data((70, 1030), dtype)
    x[::3, ::2] = x[4] = x[:, 1029] = x[8, 1:] = np.nan
    x[8, 0], x[9, 3] = -np.inf, np.inf
    fed = t.feed(x)
    return [getattr(part, op)(axis) for part in (fed, fed[3:9, :3]) for axis in (0, 1, None)]


@cases(op=["sum", "mean", "prod", "any", "all", "cumsum", "cumprod", "cummax"])
def reduce_nothing(t, op):
    return [getattr(t.input(shape), op)(axis) for shape in [(0, 5), (5, 0)] for axis in (0, 1)]


@cases(op=REDUCTIONS + ALONG_ONE_AXIS)
def reduce_scalar(t, op):
    return getattr(t.input(()), op)()


@cases(op=REDUCTIONS + ALONG_ONE_AXIS, axis=[0, 1])
def reduce_ties_and_nans(t, op, axis):
    x = t.data((70, 70), "int8", (1, 2)).astype("f") - ("prod" not in op)
    x[5, 33] = x[5, 60] = x[69, 69] = x[40, 33] = np.nan
    x[7], x[9, 3], x[:, 11] = -np.inf, np.inf, -np.inf
    return getattr(t.feed(x), op)(axis)


@cases()
def wide_integer_sums(t):
    x = t.input((3, 100), "int64", (-(2**55), 2**55))
    return [x.sum(1), x.max(0), x.cumsum(1), x.argmin(1), t.input(99, "int32", (0, 2**24)).sum()]


@cases(op=NORMS, shape=[(1,), (7, 384), (2, 3, 1000), (3, 50_001), (3001, 67), (0, 5), (5, 0)])
def normalize(t, op, shape):
    return getattr(t.input(shape, span=(-4, 8)), op)()


@cases(op=NORMS)
def normalize_tails(t, op):
    return [getattr(t.input((3, n)), op)(*[t.data(n), t.data(n)] * ("norm" in op)) for n in TAILS]


@cases(op=NORMS, dtype=FLOATS + QUANTIZED, axis=[0, 1, 2])
def normalize_types(t, op, dtype, axis):
    x = t.input((3, 5, 37), dtype)
    return getattr(x, op)(axis=axis, quant=t.quant(dtype, 1 if op == "softmax" else 4))


@cases(op=NORMS[2:], dtype=FLOATS)
def affine_norm(t, op, dtype):
    norm = getattr(t.input((5, 37), dtype), op)
    return [
        norm(t.data(37, dtype)),
        norm(t.data(37), t.data(37), eps=0.1),
        norm(None, t.data(37, dtype)),
        norm(t.input(37, dtype), t.input(37, dtype), eps=1e-12),
    ]


@cases(op=NORMS)
def normalize_extremes(t, op):
    x = t.data((6, 70))
    x[0] += 1000
    x[1] *= 100
    x[2, 69], x[3, 5:], x[4, 0] = np.nan, -np.inf, np.inf
    return getattr(t.feed(x), op)()


@cases(
    ((2, 5, 7, 12), 3),
    ((2, 9, 32), 32),
    ((1, 30, 30, 64), 1),
    ((3, 8), 2),
    dtype=["float32", "float16", "qint8"],
)
def group_norm(t, shape, groups, dtype):
    affine = t.data(shape[-1]), t.data(shape[-1])
    return t.input(shape, dtype).group_norm(groups, *affine, quant=t.quant(dtype))


@cases(dtype=["float32", "uint8", "int64"], shape=[(10, 1, 2), (14, 3, 1), (4, 14, 3)])
def argmax_of_few(t, dtype, shape):
    x = t.input(shape, dtype)
    return x.take_along_axis(x.argmax(1, keepdims=True), 1)
