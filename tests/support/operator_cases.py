"""Calls of PyTorch's operators, each with its result worked out in NumPy."""

import numpy as np
from programs import Program

rng = np.random.default_rng(0)
X, ROW, GAIN = (rng.standard_normal(shape).astype(np.float32) for shape in [(2, 4, 6), 6, 4])
IMAGE = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4) * 7 % 24
WHOLE, PICKS = np.int64([[-7, 7, 2], [0, -1, 9]]), np.int64([[3, 0], [1, 1]])
COLUMN = GAIN[:, None]


def _normalized(x, axes):
    mean, scale = (
        x.mean(axes, keepdims=True),
        (x.var(axes, keepdims=True) + np.float32(0.1)) ** -0.5,
    )
    return (x - mean) * scale, mean, scale


_GROUPS = [a.squeeze(2) if i else a for i, a in enumerate(_normalized(X.reshape(2, 2, 12), 2))]
_WINDOWS = IMAGE[:, :, :2].reshape(1, 2, 1, 2, 2, 2)
_BEST = _WINDOWS.swapaxes(3, 4).reshape(1, 2, 1, 2, 4).argmax(4)

#: Name, arguments, results. The first argument is the program's input.
CALLS = [
    ("add", (X, ROW, 10), X + 10 * ROW),
    ("sub", (X, 2.0, 0.5), X - 1),
    ("rsub", (X, 2, 3), 2 - 3 * X),
    ("mul", (WHOLE, 0.5), WHOLE.astype(np.float32) / 2),
    ("mul", (X, np.array(0.25)), X / 4),
    ("div", (WHOLE, 2, "trunc"), np.int64([[-3, 3, 1], [0, 0, 4]])),
    ("div", (X, 0.5, "floor"), X // 0.5),
    ("div", (X, 0.5, "trunc"), np.trunc(X / 0.5)),
    ("pow", (X, 2), X * X),
    ("gt", (WHOLE, 1.5), WHOLE > 1.5),
    ("logical_not", (WHOLE,), WHOLE == 0),
    ("isnan", (np.float32([1, np.nan]),), np.array([False, True])),
    ("isinf", (np.float32([1, -np.inf]),), np.array([False, True])),
    ("clamp", (X, None, 0.5), np.minimum(X, 0.5)),
    ("hardtanh", (X, 1.0, -1.0), np.full_like(X, -1)),
    ("elu", (X, 2.0, 3.0, 1), 3 * np.where(X < 0, 2 * np.expm1(X), X)),
    ("masked_fill", (X, ROW > 0, 5), np.where(ROW > 0, np.float32(5), X)),
    ("sum", (WHOLE > 0, (), False, None), np.array(3)),
    ("mean", (X, 6), np.array(X.mean())),
    ("sum", (np.ones((2, 2, 2, 2, 2), bool), 4), np.array(32)),
    ("prod", (WHOLE[:1], 3), np.array(-98, np.int32)),
    ("any", (WHOLE, (), False), WHOLE != 0),
    ("var", (X, False), np.array(X.var())),
    ("max", (X, ROW), np.maximum(X, ROW)),
    ("_softmax", (np.array(3, np.float32), -1, False), np.array(1, np.float32)),
    ("lt", (np.int8([-1, 1]), np.uint8([255, 200])), np.array([True, True])),
    ("eq", (np.float16([0.1, 0.2]), 0.1), np.array([True, False])),
    ("mul", (WHOLE > 0, WHOLE < 8), (WHOLE > 0) & (WHOLE < 8)),
    ("floor", (WHOLE,), WHOLE),
    ("clamp", (X, ROW, None), np.maximum(X, ROW)),
    ("full", ((1,), 16777217.0), np.int64([16777217])),
    ("arange", (3, 4, None, None, None), np.arange(3)),
    ("arange", (1, 9, 4, None, None, None), np.arange(1, 9)),
    ("reflection_pad1d", (X, (2, -1)), np.pad(X, [(0, 0), (0, 0), (2, 0)], "reflect")[..., :-1]),
    ("any", (WHOLE > 8, 1, True), np.array([[False], [True]])),
    ("prod", (X, 1, False, None), X.prod(1)),
    ("max", (X, 1, False), X.max(1), X.argmax(1)),
    ("min", (X,), np.array(X.min())),
    ("var", (X, (0, 2), None, False), X.var((0, 2), ddof=1)),
    ("reflection_pad1d", (X, (2, 1)), np.pad(X, [(0, 0), (0, 0), (2, 1)], "reflect")),
    ("replication_pad2d", (X, (2, 1, 0, 3)), np.pad(X, [(0, 0), (0, 3), (2, 1)], "edge")),
    ("argmax", (X, -1, False), X.argmax(-1)),
    ("cumsum", (X, 1, None), X.cumsum(1)),
    ("addmm", (GAIN, X[0], X[1].T.copy(), 2, 0.5), 2 * GAIN + X[0] @ X[1].T / 2),
    ("native_layer_norm", (X, (4, 6), None, None, 0.1), *_normalized(X, (1, 2))),
    (
        "native_group_norm",
        (X, GAIN, GAIN, 2, 4, 6, 2, 0.1),
        _GROUPS[0].reshape(X.shape) * COLUMN + COLUMN,
        *_GROUPS[1:],
    ),
    (
        "_native_batch_norm_legit_no_training",
        (X, GAIN, None, GAIN, GAIN**2, 0.1, 0.5),
        (X - COLUMN) / np.sqrt(COLUMN**2 + 0.5) * COLUMN,
    ),
    (
        "convolution",
        (X, np.ones((1, 4, 3), np.float32), None, (3,), (0,), (1,), False, (0,), 1),
        X.reshape(2, 1, 4, 2, 3).sum((2, 4)),
    ),
    (
        "max_pool2d_with_indices",
        (IMAGE, (2,), (), (0,), (1,), False),
        _WINDOWS.max((3, 5)),
        _BEST // 2 * 4 + _BEST % 2 + [0, 2],
    ),
    (
        "max_pool2d_with_indices",
        (np.full((1, 3, 3), -np.inf, np.float32), (2,), (2,), (1,), (2,), False),
        np.full((1, 2, 2), -np.inf, np.float32),
        np.full((1, 2, 2), 4),  # The only tap of each window that is not padding.
    ),
    ("avg_pool2d", (IMAGE, (2, 2), (), (0, 0), False, True, 3), _WINDOWS.sum((3, 5)) / 3),
    ("_adaptive_avg_pool2d", (IMAGE, (1, 2)), IMAGE.reshape(1, 2, 1, 3, 2, 2).mean((3, 5))),
    ("upsample_nearest2d", (IMAGE, None, (2.0, 1.0)), IMAGE.repeat(2, 2)),
    ("dim_order_ops::_to_dim_order_copy", (X, False, (0, 1, 2)), X.astype(np.int32)),
    ("as_strided_copy", (ROW, (2, 2), (1, 2), 1), ROW[1:5].reshape(2, 2).T),
    ("as_strided_copy", (ROW, (2, 2), (3, 2), None), ROW[[[0, 2], [3, 5]],]),
    ("stack", ([ROW, -ROW], -1), np.stack([ROW, -ROW], -1)),
    ("transpose_copy", (X, 0, 2), X.swapaxes(0, 2)),
    ("unsqueeze_copy", (X, -1), X[..., None]),
    ("squeeze_copy", (IMAGE, (0, 1)), IMAGE[0]),
    ("expand_copy", (COLUMN, (2, -1, 3), False), np.broadcast_to(COLUMN, (2, 4, 3))),
    ("repeat", (ROW, (2, 2)), np.tile(ROW, (2, 2))),
    ("flip", (X, (0, 2)), X[::-1, :, ::-1]),
    ("split_with_sizes_copy", (X, (1, 3), 1), X[:, :1], X[:, 1:]),
    ("slice_copy", (X, -1, -5, 2**63 - 1, 2), X[..., -5::2]),
    ("select_copy", (X, 1, -1), X[:, -1]),
    ("index", (X, [None, PICKS, -PICKS]), X[:, PICKS, -PICKS]),
    ("gather", (X[0], 1, PICKS, False), np.take_along_axis(X[0, :2], PICKS, 1)),
    ("embedding", (X[0], PICKS, -1, False, False), X[0][PICKS]),
    (
        "constant_pad_nd",
        (X[0], (-1, 2, 1, 0), 9),
        np.pad(X[0, :, 1:], [(1, 0), (0, 2)], constant_values=9),
    ),
    ("full_like", (WHOLE, 3, None), np.full_like(WHOLE, 3)),
    ("full", ((2, 3), True), np.ones((2, 3), bool)),
    ("scalar_tensor", (1.5,), np.array(1.5, np.float32)),
    ("arange", (1, 2.2, 0.5), np.float32([1, 1.5, 2])),
    ("arange", (3,), np.arange(3)),
    (
        "quantized_decomposed::quantize_per_tensor",
        (np.float32([-99, 0.26, 99]), 0.5, 3, -127, 127, 1),
        np.int8([-127, 4, 127]),
    ),
    (
        "quantized_decomposed::dequantize_per_tensor",
        (np.int8([-128, 4]), 0.5, 3, -128, 127, 1, None),
        np.float32([-65.5, 0.5]),
    ),
]


def program_for(name, arguments, *results):
    """A program that makes the one call, and the arrays for its inputs."""
    p, (first, *rest) = Program(), arguments
    fed = isinstance(first, np.ndarray)
    indices = [
        p.input(first.shape, first.dtype) if fed else p.argument(first),
        *map(p.argument, rest),
    ]
    outs = [p.tensor(result.shape, result.dtype) for result in results]
    p.kernel(name, indices, *outs)
    return p.to_bytes(outs), [first] * fed
