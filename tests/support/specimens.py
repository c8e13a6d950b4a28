"""One small graph for every op and every datatype. Their numbers come from no random generator."""

import functools
import math

import ml_dtypes
import numpy as np

import xgraph as xg
from xgraph.ir.dtypes import BY_NAME
from xgraph.ir.node import OPS
from xgraph.ops.reduction import REDUCTIONS

IMAGE = (1, 3, 3, 2)


def ramp(shape, dtype="float32"):
    """Small positive numbers that every dtype holds exactly."""
    numbers = (np.arange(math.prod(shape)) * 5 % 7 + 1).reshape(shape)
    if "float" in dtype:
        return (numbers / 4).astype(BY_NAME[dtype])
    return numbers > 3 if dtype == "bool" else numbers.astype(BY_NAME[dtype])


def inputs_for(graph, size=2):
    shapes = ([size if isinstance(d, str) else d for d in port.shape] for port in graph.inputs)
    return {p.name: ramp(s, p.dtype.name) for p, s in zip(graph.inputs, shapes, strict=True)}


def _elementwise(op, new):
    def result(x):
        return getattr(x, op.name)(*[ramp((3,), x.dtype.name)[::-1]][: op.arity[0] - 1])

    try:
        result(xg.Builder().input("trial", (3,)))
    except xg.Error:
        return result(new((3,), "int32"))
    return result(new((3,)))


def _weights(dtype, quant, shape=(3, 5)):
    return xg.Builder().constant(ramp(shape, dtype), quant=quant)


def _plain(dtype, new):
    return new((2,), dtype).concatenate(ramp((3,), dtype))


def _special_floats(dtype, new):
    info, word = ml_dtypes.finfo(BY_NAME[dtype]), f"u{BY_NAME[dtype].itemsize}"
    numbers = np.array([-0.0, np.nan, -np.inf, info.max, info.smallest_subnormal], BY_NAME[dtype])
    nans = ~np.array([0, 1 << (info.nmant - 1)], word)
    return xg.Builder().constant(np.concatenate([numbers, nans.view(numbers.dtype)]))


_CHANNELS = xg.Quant([0.5, 0.25, 0.1], axis=0)

OP_RECIPES = {
    **{op.name: functools.partial(_elementwise, op) for op in OPS.values() if op.elementwise},
    **{name: lambda new, name=name: getattr(new(("n", 3)), name)(axis=1) for name in REDUCTIONS},
    "fully_connected": lambda new: new(("n", 3)).fully_connected(ramp((2, 3)), ramp((2,))),
    "matmul": lambda new: new((2, 1, 3)) @ ramp((3, 2)),
    "attention": lambda new: new((1, 2, "n", 2)).attention(
        ramp((1, 1, 2, 2)), ramp((1, 1, 2, 2)), causal="start", scale=0.5
    ),
    "conv2d": lambda new: new(("n", "h", 3, 2)).conv2d(
        ramp((2, 3, 3, 2)), ramp((2,)), stride=2, padding="same"
    ),
    "conv_transpose2d": lambda new: new(IMAGE).conv_transpose2d(ramp((1, 2, 2, 2)), padding=1),
    "cast": lambda new: new((3,)).astype(np.int32),
    "clamp": lambda new: new((3,)).clip(-0.0, 1.1),
    "where": lambda new: new((3,), "bool").where(new((3,)), -1),
    "slice": lambda new: new(("n", 5))[1:, ::-2],
    "take": lambda new: new((3, 2)).take([2, -3], 0),
    "take_along_axis": lambda new: new((2, 3)).take_along_axis([[2], [0]]),
    "scatter": lambda new: new((3, "n", 2)).at[[2, -1], 1:, [0, 0]].add(new((2, 1))),
    "cond": lambda new: xg.Builder().cond(new((), "bool"), lambda: 1.0, lambda: new(())),
    **dict.fromkeys(
        ("loop", "parameter", "result"),
        lambda new: xg.Builder().scan(lambda c, x: (c + x, c), 0.0, new(("n",)))[1],
    ),
    "size": lambda new: new(("n",))[: new((), "int64")],
    "sort": lambda new: new(("n", 5)).sort(descending=True),
    "argsort": lambda new: new(("n", 5)).top_k(2)[1],
    "flatnonzero": lambda new: new(("n", 5), "bool").flatnonzero(size=6),
    "non_max_suppression": lambda new: new(("n", 4)).non_max_suppression(
        new((2, "n")), 0.25, max_boxes=3, padded=True
    ),
    "roi_align": lambda new: new(IMAGE).roi_align(new(("n", 4)), 2),
    "arange": lambda new: xg.Builder().arange(1, new(("n",)).shape[0] * 3, 2),
    "run_count": lambda new: xg.Builder().fresh_seed(3),
    "entropy": lambda new: xg.Builder().fresh_seed() * 0,
    "irfft": lambda new: new(("n", 3, 2)).irfft(),
    "rfft": lambda new: new(("n", 4)).rfft(),
    "frames": lambda new: new((2, 5)).frames(3, 2),
    "interpolate": lambda new: new(IMAGE).resize_cubic((2, 3)),
    "softmax": lambda new: new((2, 3)).softmax(),
    "log_softmax": lambda new: new((2, 3)).log_softmax(),
    "layer_norm": lambda new: new((2, 3)).layer_norm(ramp((3,)), ramp((3,))),
    "rms_norm": lambda new: new((2, 3)).rms_norm(ramp((3,)), eps=1e-6),
    "max_pool2d": lambda new: new(IMAGE).max_pool2d(2, ceil_mode=True),
    "avg_pool2d": lambda new: new(IMAGE).avg_pool2d(2, padding=1, count_include_pad=True),
    "quantize": lambda new: new((3,)).quantize(xg.Quant(0.1, 3), np.uint8),
    "dequantize": lambda new: new((3,), "int8", xg.Quant(0.1, -3)).dequantize(),
    "quantize_dynamic": lambda new: (
        new((2, 5)).quantize_dynamic().fully_connected(_weights("int8", _CHANNELS))
    ),
    "resize": lambda new: new(IMAGE).resize_bilinear((2, 4), scale=(0.75, 1.5)),
    "reshape": lambda new: new(("n", 4)).reshape(-1, 2),
    "transpose": lambda new: new((2, 3)).T,
    "broadcast_to": lambda new: new((3,)).broadcast_to((2, 3)),
    "concatenate": lambda new: new(("n",)).concatenate(new(("m, or more",)), ramp((1,))),
    "pad": lambda new: new((3,)).pad((1, 2), 9),
}

TYPE_RECIPES = {
    **{name: functools.partial(_plain, name) for name in BY_NAME if name != "int4"},
    **{
        f"{name}_special": functools.partial(_special_floats, name)
        for name in BY_NAME
        if "float" in name
    },
    "uint8_per_tensor": lambda new: new((3,), "uint8", xg.Quant(0.5, 128)).relu(),
    "int8_per_channel": lambda new: new((1, 5), "int8", xg.Quant(0.5, 1)).fully_connected(
        _weights("int8", _CHANNELS),
        _weights("int32", xg.Quant(_CHANNELS.scale / 2, axis=0), (3,)),
        quant=xg.Quant(0.5, -2),
    ),
    "int4_per_channel": lambda new: new((1, 5)).fully_connected(_weights("int4", _CHANNELS)),
    "int4_per_block": lambda new: new((1, 13)).fully_connected(
        _weights("int4", xg.Quant(ramp((3, 2)), ramp((3, 2), "int32"), block=8), (3, 13))
    ),
}

RECIPES = OP_RECIPES | TYPE_RECIPES


def specimen(*names):
    """A graph with one output for each of these recipes."""
    b = xg.Builder()

    def new(labels, shape, dtype="float32", quant=None):
        return b.input(next(labels), shape, dtype, quant=quant)

    for name in names:
        b.output(name, RECIPES[name](functools.partial(new, iter([f"{name}_x", f"{name}_y"]))))
    return b.build()
