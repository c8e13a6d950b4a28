"""Chains of ops that a back end may fuse, rewrite or run band by band."""

import numpy as np
from promises import WHOLE_MODEL

from op_cases.table import cases

PRODUCERS = {
    "dense": lambda t, x: t.dense(x, x.shape[3]),
    "dynamic_dense": lambda t, x: t.dense(x.quantize_dynamic(), x.shape[3], "dyn_w8"),
    "matmul": lambda t, x: x @ t.weights((x.shape[3], x.shape[3]), "f32_runtime"),
    "pointwise": lambda t, x: t.conv(x, x.shape[3]),
    "conv3x3": lambda t, x: t.conv(x, x.shape[3], 3, padding=1),
    "depthwise": lambda t, x: t.conv(x, x.shape[3], 3, groups=x.shape[3], padding=1),
    "transposed": lambda t, x: t.conv(x, x.shape[3], 3, op="conv_transpose2d", padding=1),
    "pool": lambda t, x: x.max_pool2d(3, stride=1, padding=1),
    "norm": lambda t, x: x.layer_norm(t.data(x.shape[3])),
}
#: Each takes the producer's result and its input.
EPILOGUES = {
    "relu6": lambda t, y, x: (y * 4).relu6(),
    "scale_shift": lambda t, y, x: (y * t.data(y.shape[3]) + t.data(y.shape[3])).relu(),
    "residual": lambda t, y, x: (x + y).relu(),
    "residual_after_clamp": lambda t, y, x: y.relu() + x,
    "two_clamps": lambda t, y, x: y.clip(-1, 0.5).clip(0.75, 2) + y.clip(0, 1).clip(-1, 0.5),
    "broadcast_residual": lambda t, y, x: y + x[:, :1] + t.input((y.shape[0], 1, 1, 1)),
    "widening": lambda t, y, x: y + t.input((2, 1, 1, 1, 1)),
    "computed_residual": lambda t, y, x: x * x + y + x,
    "subtracted": lambda t, y, x: x - y,
    "doubled": lambda t, y, x: y + y,
    "silu": lambda t, y, x: y * y.sigmoid(),
    "gelu": lambda t, y, x: y * 0.5 * (1 + (y / np.sqrt(2)).erf()),
    "shared": lambda t, y, x: [y, y.relu(), y + y.relu()],
    "against_own_view": lambda t, y, x: y + y.flip(2),
    "quantize": lambda t, y, x: y.relu().quantize(t.quant("quint8"), "uint8"),
    "cast": lambda t, y, x: y.hardswish().astype("float16"),
}


@cases(producer=PRODUCERS, follower=EPILOGUES)
def epilogue(t, producer, follower):
    x = t.input((2, 9, 10, 67))
    return EPILOGUES[follower](t, PRODUCERS[producer](t, x), x)


@cases(
    ((1, 56, 56, 24), 3, 1),
    ((1, 57, 55, 16), 3, 2),
    ((2, 28, 28, 40), 5, 1),
    ((3, 15, 13, 19), 5, 2),
    ((1, 7, 7, 160), 3, 1),
    scheme=["f32", "s8"],
    tolerance=WHOLE_MODEL,
)
def inverted_residual(t, shape, kernel, stride, scheme):
    x, wide = t.activations(shape, scheme), shape[3] * 6
    y = t.conv(x, wide, 1, scheme).relu6()
    y = t.conv(y, wide, kernel, scheme, groups=wide, stride=stride, padding="same").relu6()
    y = t.conv(y, shape[3], 1, scheme)
    return y if stride > 1 else y.add(x, quant=t.result_quant(scheme))


@cases(shape=[(1, 28, 28, 96), (3, 7, 9, 35)], tolerance=WHOLE_MODEL)
def squeeze_and_excite(t, shape):
    y = t.conv(t.input(shape), shape[3], 3, groups=shape[3], padding=1).silu()
    gate = t.conv(t.conv(y.mean((1, 2), keepdims=True), 8).silu(), shape[3]).sigmoid()
    return t.conv(y * gate, 24)


@cases(scheme=["f32", "s8"], tolerance=WHOLE_MODEL)
def residual_network(t, scheme):
    x = t.conv(t.activations((1, 96, 96, 3), scheme), 64, 7, scheme, stride=2, padding=3).relu()
    x = x.max_pool2d(3, stride=2, padding=1)
    y = t.conv(t.conv(x, 64, 3, scheme, padding=1).relu(), 64, 3, scheme, stride=2, padding=1)
    shortcut = t.conv(x, 256, 1, scheme, stride=2)
    return t.conv(y.relu(), 256, 1, scheme).add(shortcut, quant=t.result_quant(scheme))


@cases((1, 128, 12, 32), (3, 11, 2, 9), fused=[True, False], tolerance=WHOLE_MODEL)
def transformer_layer(t, batch, tokens, heads, depth, fused):
    width = heads * depth
    x, mask = t.input((batch, tokens, width)), t.input((batch, 1, 1, tokens))
    q, k, v = (t.dense(x, width).split_dim(2, (heads, depth)).swapaxes(1, 2) for _ in range(3))
    scores = q @ k.swapaxes(2, 3) / np.sqrt(depth) + mask
    mixed = q.attention(k, v, mask) if fused else scores.softmax() @ v
    x = (t.dense(mixed.swapaxes(1, 2).fuse_dims(2, 2), width) + x).layer_norm(t.data(width))
    return (t.dense(t.dense(x, 4 * width).gelu(), width) + x).layer_norm(None, t.data(width))


@cases(size=[5, 100_003], tolerance=WHOLE_MODEL)
def long_chain(t, size):
    x = y = t.input(size)
    for step in range(60):
        y = (y * 0.7 + x).tanh() if step % 2 else y - step / 100
    return y


@cases(tolerance=WHOLE_MODEL)
def many_live_values(t):
    terms = [t.input(70).tanh() * (index + 1) for index in range(40)]
    return sum(terms[1:], terms[0]) * sum(terms[-2::-1], terms[-1]).sigmoid()


@cases(value=[0, 1], op=["conv", "depthwise", "max_pool", "avg_pool"], scheme=["f32", "s8"])
def explicit_padding(t, value, op, scheme):
    x = t.activations((2, 6, 7, 5), scheme).pad(((0, 0), (1, 2), (0, 1), (0, 0)), value)
    if op.endswith("pool"):
        return getattr(x, f"{op}2d")(3, stride=1)
    return t.conv(x, 5, 3, scheme, groups=5 if op == "depthwise" else 1, padding=1)


@cases(tolerance=WHOLE_MODEL)
def channels_first(t):
    def nchw(function, x):
        return function(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)

    x = nchw(lambda x: t.conv(x, 8, 3, padding=1), t.input((2, 3, 8, 8)))
    y = (x * t.data((8, 1, 1)) + t.data((8,))).relu().concatenate(x, axis=1)
    y = nchw(lambda x: x.max_pool2d(2), y.pad(((0, 0), (0, 1), (1, 1), (2, 0))))
    return [y[:, 2:, ::2], y.mean((2, 3)), y.sum(1, keepdims=True), y.softmax(1), y.argmax(2)]


@cases()
def shared_weights(t):
    weights = t.weights((16, 16))
    x = t.input((5, 16))
    return [x.fully_connected(weights) * 2, x.fully_connected(weights), x @ weights, weights]
