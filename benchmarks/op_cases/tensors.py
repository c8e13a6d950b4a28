"""Reductions, normalizations, products and data movement, in the same layout on every engine."""

from collections.abc import Iterator
from dataclasses import replace
from operator import methodcaller

import numpy as np

import xgraph as xg
from benchmarks.case import Case, fully_connected, integers, normal
from benchmarks.peer_files import Node

SIZES = {"small": (13, 37), "large": (509, 771)}  # Rows and channels.
_TFLITE_INT64 = 4

# By the name of xgraph's method: TFLite's op, and the operation of ncnn's Reduction.
_REDUCTIONS = {
    "sum": ("SUM", 0),
    "mean": ("MEAN", 3),
    "max": ("REDUCE_MAX", 4),
    "min": ("REDUCE_MIN", 5),
    "prod": ("REDUCE_PROD", 6),
    "sum_squared": (None, 2),
    "any": ("REDUCE_ANY", None),
    "all": ("REDUCE_ALL", None),
}


def cases(rows: int, channels: int) -> Iterator[Case]:
    x = normal(1, rows, channels)
    yield from _reductions(x)
    yield from _normalizations(x)
    yield from _products(x)
    yield from _movements(x)


def _reduction(name: str, x: np.ndarray, axis: int) -> Case:
    tflite, ncnn = _REDUCTIONS[name]
    return Case(
        f"{name} axis={axis}",
        [x],
        methodcaller(name, axis),
        Node(f"{tflite}:Reducer", 0, np.int32([axis])) if tflite else None,
        # ncnn's axes do not count the batch.
        None if ncnn is None else Node(f"Reduction 0={ncnn} 1=0 -23303=1,{axis - 1} 5=1"),
    )


def _reductions(x: np.ndarray) -> Iterator[Case]:
    for name in ("sum", "mean", "max", "min", "sum_squared"):
        yield _reduction(name, x, 2)
    for name in ("sum", "max"):
        yield _reduction(name, x, 1)
    yield _reduction("prod", 1 + x / 100, 2)
    for name, mask, onnx in ("any", x > 3, "ReduceMax"), ("all", x < 3, "ReduceMin"):
        yield replace(_reduction(name, mask, 2), onnx=Node(onnx, 0, np.int64([2]), keepdims=0))
    for name, tflite in ("argmax", "ARG_MAX:ArgMax"), ("argmin", "ARG_MIN:ArgMin"):
        yield Case(
            name,
            [x],
            methodcaller(name, 2),
            Node(tflite, 0, np.int32([2]), outputType=_TFLITE_INT64),
        )
    yield Case(
        "cumsum",
        [x],
        methodcaller("cumsum", 2),
        Node("CUMSUM:Cumsum", 0, np.int32(2)),
        Node("CumulativeSum 0=1"),
    )


def _normalizations(x: np.ndarray) -> Iterator[Case]:
    channels = x.shape[-1]
    weight, bias = normal(channels), normal(channels)
    yield Case(
        "softmax",
        [x],
        xg.Value.softmax,
        Node("SOFTMAX:Softmax", 0, beta=1.0),
        Node("Softmax 0=1 1=1"),
    )
    yield Case("log_softmax", [x], xg.Value.log_softmax, Node("LOG_SOFTMAX", 0))
    yield Case(
        "layer_norm",
        [x],
        methodcaller("layer_norm", weight, bias),
        ncnn=Node(f"LayerNorm 0={channels} 1=0.00001", weight, bias),
    )
    yield Case(
        "rms_norm",
        [x],
        methodcaller("rms_norm", weight),
        ncnn=Node(f"RMSNorm 0={channels} 1=0.00001", weight),
    )


def _products(x: np.ndarray) -> Iterator[Case]:
    _, rows, channels = x.shape
    yield fully_connected(rows, channels, channels + 2)
    yield replace(fully_connected(1, channels, channels + 2), name="fully_connected one row")
    yield Case(
        "matmul",
        [normal(1, 3, rows // 2, channels // 3), normal(1, 3, channels // 3, rows)],
        xg.Value.matmul,
        Node("BATCH_MATMUL:BatchMatMul", 0, 1),
        Node("MatMul"),
    )
    heads, tokens, depth = 3, rows // 2 | 1, channels // 12 | 17
    query, key, value = (normal(1, heads, tokens, depth) for _ in range(3))
    yield Case(
        "attention",
        [query, key, value],
        xg.Value.attention,
        [
            Node("MUL:Mul", 0, np.float32(depth**-0.5)),
            Node("BATCH_MATMUL:BatchMatMul", -1, 1, adjY=True),
            Node("SOFTMAX:Softmax", -1, beta=1.0),
            Node("BATCH_MATMUL:BatchMatMul", -1, 2),
        ],
        Node("SDPA"),
    )
    yield Case(
        "attention causal",
        [query, key, value],
        lambda *operands: xg.Value.attention(*operands, causal=True),
    )
    angles = normal(1, rows, depth)
    cosines, sines = np.cos(angles), np.sin(angles)
    table = np.concatenate([cosines[0], sines[0]], axis=1)
    yield Case(
        "rope",
        [normal(1, rows, heads * 2 * depth)],
        lambda x: x.split_dim(2, (heads, 2 * depth)).rope(table).fuse_dims(2, 2),
        onnx=Node("RotaryEmbedding", 0, cosines, sines, num_heads=heads),
    )


def _movements(x: np.ndarray) -> Iterator[Case]:
    _, rows, channels = x.shape
    yield Case(
        "transpose",
        [x],
        methodcaller("transpose", 0, 2, 1),
        Node("TRANSPOSE", 0, np.int32([0, 2, 1])),
        Node("Permute 0=1"),
    )
    yield Case(
        "reshape",
        [x],
        methodcaller("reshape", 1, channels, rows),
        Node("RESHAPE", 0, np.int32([1, channels, rows])),
    )
    yield Case(
        "slice",
        [x],
        lambda x: x[:, 1:, 3:],
        Node("SLICE", 0, np.int32([0, 1, 3]), np.int32([1, rows - 1, channels - 3])),
        Node(f"Crop 0=3 1=1 3={channels - 3} 4={rows - 1}"),
    )
    yield Case("flip", [x], methodcaller("flip", 2), Node("REVERSE_V2", 0, np.int32([2])))
    yield Case(
        "tile",
        [x],
        methodcaller("tile", (1, 1, 2)),
        Node("TILE", 0, np.int32([1, 1, 2])),
        Node("Tile 0=1 1=2"),
        onnx=Node("Tile", 0, np.int64([1, 1, 2])),
    )
    yield Case(
        "broadcast_to",
        [x[:, :1]],
        methodcaller("broadcast_to", x.shape),
        Node("BROADCAST_TO", 0, np.int32(x.shape)),
    )
    yield Case(
        "gather",
        [x, integers(rows, rows)],
        lambda x, indices: x.gather(indices, axis=1),
        Node("GATHER:Gather", 0, 1, axis=1),
    )
    yield Case("take_along_axis", [x, integers(channels, *x.shape)], xg.Value.take_along_axis)
