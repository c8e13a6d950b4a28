"""Ops that move data, and every kind of op on views and on empty tensors."""

import itertools

from sketch import DTYPES, QUANTIZED, VIEWS

from op_cases.table import TAILS, cases

#: Each takes a sketch and a value of shape [n, 6, 8, 12].
MOVES = {
    "identity": lambda t, x: x,
    "copy": lambda t, x: x.copy(),
    "reshape": lambda t, x: x.reshape(x.shape[0], 16, 36),
    "flatten": lambda t, x: x.flatten(),
    "expand_squeeze": lambda t, x: x.expand_dims((0, 3)).squeeze(0),
    "fuse_split": lambda t, x: x.fuse_dims(1, 2).split_dim(2, (3, 4)),
    "transpose": lambda t, x: x.transpose(0, 3, 1, 2),
    "transpose_reshape": lambda t, x: x.swapaxes(1, 2).fuse_dims(2, 2).moveaxis(0, 2),
    "broadcast": lambda t, x: x[:, :1].broadcast_to((2, x.shape[0], 5, 8, 12)),
    "tile": lambda t, x: x.tile((2, 1, 3)),
    "slice": lambda t, x: x[:, 1:5, ::-3, 1::2],
    "index": lambda t, x: x[:, -1, None, ..., 3],
    "flip": lambda t, x: x.flip((1, 3)),
    "split": lambda t, x: x.split(3, axis=3) + x.split([1, 4], axis=1),
    "concatenate": lambda t, x: [x.concatenate(x.flip(1), x, axis=axis) for axis in range(4)],
    "stack": lambda t, x: x.stack(x.flip(2), axis=-1),
    "pad": lambda t, x: x.pad(((0, 1), (2, 0), (1, 3), (0, 5)), 1),
    "pad_modes": lambda t, x: [
        x.pad(((0, 0), (2, 7), (1, 0), (3, 3)), mode=mode)
        for mode in ("edge", "reflect", "symmetric", "wrap")
    ],
    "depth_to_space": lambda t, x: x.depth_to_space(2),
    "space_to_depth": lambda t, x: x.space_to_depth(2),
    "take": lambda t, x: [x.take(t.input((2, 3), "int64", (-6, 5)), axis) for axis in (1, 2, 3)],
    "take_constant": lambda t, x: x[:, :, [7, 0, -1, 0]],
    "take_along_axis": lambda t, x: [
        x.take_along_axis(t.input((x.shape[0], 6, 1, 12), "int32", (-6, 5)), axis)
        for axis in (1, 2, 3)
    ],
    "scatter": lambda t, x: [
        x.at[:, t.input(9, "int32", (-6, 5)), ::-2].set(x[:, :1, :4]),
        x.at[:, 1:, t.input((2, 1), "int64", (-8, 7)), [3, -9, 3]].max(x[:, 1:, :2, :3]),
    ],
}
COMPUTATIONS = {
    "unary": lambda t, x: x.tanh(),
    "binary": lambda t, x: x * t.input(x.shape) + t.input(12),
    "where": lambda t, x: t.input(x.shape, "bool").where(x, 2),
    "cast": lambda t, x: x.astype("float16"),
    "quantize": lambda t, x: x.quantize(t.quant("qint8")),
    "dequantize": lambda t, x: t.input(x.shape, "quint8").dequantize(),
    "sum": lambda t, x: [x.sum(axis) for axis in (1, 3, (1, 2), (1, 3))],
    "argmax": lambda t, x: [x.argmax(axis) for axis in (1, 3)],
    "cumsum": lambda t, x: [x.cumsum(axis) for axis in (1, 3)],
    "softmax": lambda t, x: [x.softmax(axis) for axis in (1, 3)],
    "rms_norm": lambda t, x: x.rms_norm(t.input(12), t.input(12)),
    "fully_connected": lambda t, x: [t.dense(x, 19, scheme) for scheme in ("f32", "f32_runtime")],
    "int8_fully_connected": lambda t, x: t.dense(t.input(x.shape, "qint8"), 19, "s8_runtime"),
    "dynamic_fully_connected": lambda t, x: t.dense(x.quantize_dynamic(), 19, "dyn_w8"),
    "blocks_fully_connected": lambda t, x: t.dense(x.quantize_dynamic(block=4), 19, "dyn_w8"),
    "matmul": lambda t, x: [x @ t.input((6, 12, 5)), x @ x.swapaxes(2, 3), x.swapaxes(2, 3) @ x],
    "attention": lambda t, x: x.attention(t.input(x.shape), t.input(x.shape), t.input((8, 8))),
    "conv2d": lambda t, x: [t.conv(x, 19, kernel, padding="same") for kernel in (1, 3)],
    "runtime_conv2d": lambda t, x: t.conv(x, 19, 3, "f32_runtime", stride=2),
    "int8_conv2d": lambda t, x: t.conv(t.input(x.shape, "qint8"), 19, 3, "s8", padding=1),
    "winograd": lambda t, x: t.conv(t.input((x.shape[0], 16, 16, 64)), 64, 3, padding=1),
    "depthwise": lambda t, x: t.conv(x, 12, 3, groups=12, padding=1),
    "conv_transpose2d": lambda t, x: t.conv(x, 5, 3, op="conv_transpose2d", stride=2),
    "pool": lambda t, x: [x.max_pool2d(3, padding=1), x.avg_pool2d(3, padding=1)],
    "resize": lambda t, x: [x.resize_bilinear((9, 5)), x.resize_nearest((9, 5))],
}
OPS = MOVES | COMPUTATIONS


@cases(op=MOVES, dtype=["float32", "bfloat16", "int64", "bool", "qint8"])
def move(t, op, dtype):
    return MOVES[op](t, t.input((2, 6, 8, 12), dtype))


@cases(op=OPS, view=VIEWS)
def on_view(t, op, view):
    t.view = view
    return OPS[op](t, t.input((2, 6, 8, 12)))


@cases(op=OPS)
def on_empty_batch(t, op):
    return OPS[op](t, t.input((0, 6, 8, 12)))


@cases(op=OPS)
def on_dynamic_batch(t, op):
    t.sizes["batch"] = 3
    return OPS[op](t, t.input(("batch", 6, 8, 12)))


@cases(op=[op for op in COMPUTATIONS if op not in ("quantize", "cast")])
def into_view(t, op):
    """A back end may have the op write straight into its part of what follows."""

    def result():
        values = COMPUTATIONS[op](t, t.input((2, 6, 8, 12)))
        return values[-1] if isinstance(values, list) else values

    def beside_input(x, axis):
        return x.concatenate(t.feed(t.data(x.shape, x.dtype.name), x.quant), axis=axis)

    joined = [beside_input(result(), axis) for axis in (0, -1)]
    return [*joined, result().T, result().pad(1), result()[1:, ::-2]]


@cases(dtype=DTYPES + QUANTIZED)
def scalars(t, dtype):
    x = t.input((), dtype)
    row = t.input(5, dtype)
    return [
        x,
        x.copy(),
        x.reshape(1, 1),
        x.broadcast_to((2, 3)),
        x.stack(x),
        row[3],
        row.take(t.input((), "int32", (0, 4))),
    ]


@cases(order=list(itertools.permutations(range(4))))
def transpose(t, order):
    return t.input((3, 17, 5, 20)).transpose(order)


@cases(
    shape=[(513, 517), (3, 100_001), (2, 3, 2, 3, 2, 3, 2, 3)],
    dtype=["float32", "float16", "uint8", "int64"],
)
def large_transpose(t, shape, dtype):
    return t.input(shape, dtype).T


@cases(dtype=["float32", "uint8"])
def copy_tails(t, dtype):
    return [x.T.concatenate(x.flip().T, axis=0) for x in (t.input((3, n), dtype) for n in TAILS)]


@cases(dtype=QUANTIZED)
def concatenate_and_requantize(t, dtype):
    parts = [t.input((3, n), dtype) for n in (5, 0, 33)]
    return [t.builder.concatenate(parts, 1, quant=quant) for quant in (None, t.quant(dtype))]


@cases(shape=[(1500,), (3, 700), (40, 3, 11)])
def concatenate_in_bands(t, shape):
    x, y = t.input((*shape, 67)), t.input((*shape, 5))
    return t.builder.concatenate([x, y * t.data(5), x[..., ::-1], x * x - x * t.data(67), y], -1)


@cases(parts=[2, 3, 4, 5, 6], dtype=["float32", "int8", "int64"], cropped=[False, True])
def concatenate_copies(t, parts, dtype, cropped):
    inputs = [
        t.input((2, 30, 9, channels), dtype) for channels in (67, 64, 16, 130, 20, 90)[:parts]
    ]
    return t.builder.concatenate([x[:, 1:, 2:] if cropped else x for x in inputs], -1)


@cases()
def concatenate_many(t):
    parts = [t.input((2, n % 4)).abs() if n % 3 else t.data((2, 2)) for n in range(1, 100)]
    return t.builder.concatenate(parts, 1)


@cases()
def pad_with_runtime_value(t):
    return [t.input(shape).pad(2, t.input(())) for shape in [(3, 5), (0, 5), (300, 700)]]


@cases(dtype=["float32", "float16"], indices=["int32", "int64"], shape=[(2, 128), (0,), (3000,)])
def embedding(t, dtype, indices, shape):
    return t.builder.gather(t.data((500, 67), dtype), t.input(shape, indices, (-500, 499)))


@cases()
def quantized_embedding(t):
    return t.weights((50, 67), "u8").gather(t.input((2, 9), "int64", (0, 49))).dequantize()
