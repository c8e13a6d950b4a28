"""Seeded random graphs: convolutional, transformer-like, mixed, quantized and of every dtype."""

import contextlib
import math
import random

import numpy as np
from promises import is_rounded
from sketch import DTYPES, FLOATS, SCHEMES, VIEWS, Sketch

import xgraph as xg
from xgraph.compiler.specialize import specialize

#: Ops whose result jumps, so that they must start from the same operands as the reference.
JUMPS = {"less", "greater", "equal", "floor", "rint", "sign", "argmax", "cast", "quantize_dynamic"}
ACTIVATIONS = [
    "relu",
    "relu",
    "relu6",
    "silu",
    "gelu",
    "approx_gelu",
    "hardswish",
    "hardsigmoid",
    "sigmoid",
    "tanh",
]
CHANNELS = [1, 3, 4, 8, 13, 16, 24, 32, 33, 48, 64, 67, 96]
ARITHMETIC = ["add", "subtract", "multiply", "maximum", "minimum"]
MOST_ELEMENTS = 200_000


class Generator(Sketch):
    """Grows a graph by steps. Each takes a recent value, and may use any earlier one."""

    def __init__(self, seed):
        super().__init__(seed)
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.values = []

    def chance(self, probability):
        return self.random.random() < probability

    def size(self, name, low, high):
        size = self.random.randint(low, high)
        if self.chance(0.7):
            return size
        self.sizes[name] = size
        return name

    def axis(self, x):
        return self.random.randrange(max(x.ndim, 1))

    def grow(self, first, steps):
        self.values.append(first)
        for _ in range(self.random.randint(1, 16)):
            x = self.values[-1] if self.chance(0.8) else self.pick(self.values)
            # A step that does not suit its operand is refused, and leaves dead nodes behind.
            with contextlib.suppress(xg.Error):
                result = self.pick(steps)(self, x)
                if 0 < math.prod(self.fixed(result.dims)) <= MOST_ELEMENTS:
                    self.values.append(result)

    def partner(self, x):
        """Something that broadcasts against x: an earlier value, a constant or an input."""
        alike = [v for v in self.values if v.dims == x.dims and v.dtype == x.dtype]
        if alike and self.chance(0.6):
            return self.pick(alike)
        sizes = [size if isinstance(size, int) or str(size) in self.sizes else 1 for size in x.dims]
        shape = [self.pick([1, size]) for size in sizes[self.random.randint(0, x.ndim) :]]
        if self.chance(0.5) and self.fixed(shape) == tuple(shape):
            return self.builder.constant(self.data(shape, x.real_dtype.name))
        return self.input(shape, x.real_dtype.name)

    def fixed_size(self, x, axis):
        if not x.ndim or not isinstance(x.dims[axis], int):
            raise xg.Error("this step needs an axis of fixed size")
        return x.dims[axis]

    def quant_like(self, x):
        return self.quant(f"q{x.dtype}")

    def scheme(self, x):
        if x.quant:
            return self.pick(
                ["s8", "s8", "s8_tensor", "s8_asym", "s8_w4", "s8_runtime", "s8_to_f32"]
                if x.dtype == np.int8
                else ["u8", "u8_ws8"]
            )
        return self.pick(["f32"] * 12 + ["f32_runtime", "f32_w16", "f32_w8"])

    def finish(self):
        shared = [value for value in self.values if self.chance(0.12)]
        graph = self.build([self.values[-1], *shared])
        for index, value in enumerate(graph.values):
            if _may_round_either_way(value):
                self.builder.output(f"rounded{index}", value)
            if value.op.name in JUMPS:
                for position, operand in enumerate(value.inputs):
                    if operand.dtype == np.float32:
                        self.builder.output(f"operand{index}_{position}", operand)
        return self.builder.build()


def _may_round_either_way(value):
    if not value.inputs or value.op.only_moves_data:
        return False
    if value.quant:
        picks = value.op.name in ("clamp", "max_pool2d", "pad")
        return is_rounded(value) and not (picks and value.quant == value.inputs[0].quant)
    return value.dtype.itemsize == 2 and value.op.name not in (*ARITHMETIC, "cast")


def activation(t, x):
    op = t.pick(ACTIVATIONS)
    return getattr(x, op)(quant=None if "relu" in op else t.quant_like(x))


def unary(t, x):
    return t.pick(
        [
            lambda: getattr(
                x, t.pick(["abs", "negative", "erf", "softplus", "elu", "leaky_relu"])
            )(),
            lambda: getattr(
                x.tanh() * 3, t.pick(["sin", "cos", "exp", "square", "floor", "rint", "sign"])
            )(),
            lambda: getattr(
                x.abs() + 0.5, t.pick(["sqrt", "rsqrt", "log", "reciprocal", "cbrt"])
            )(),
            lambda: x.clip(t.random.uniform(-2, 0.5), t.random.uniform(0.5, 2)),
            lambda: x.tanh() ** t.pick([1, 2, 3]),
            lambda: x * x.sigmoid(),
            lambda: x.astype(t.pick(["float16", "bfloat16", "int32", "bool"])).astype("float32"),
        ]
    )()


def binary(t, x):
    op = t.pick(["add", "add", "add", "subtract", "multiply", "maximum", "minimum", "prelu"])
    left, right = t.random.sample([x, t.partner(x)], 2)
    return getattr(left, op)(right, quant=t.quant_like(x))


def divide(t, x):
    return x / (t.partner(x).abs() + 0.5)


def select(t, x):
    return getattr(x, t.pick(["less", "greater", "equal"]))(t.partner(x)).where(t.partner(x), x)


def scale_and_shift(t, x):
    channels = t.fixed_size(x, -1)
    return x * t.data(channels) + t.data(channels)


def _window(t):
    return {
        "stride": t.pick([1, 1, 1, 2, 2, (1, 2)]),
        "padding": t.pick(["same", "same", "same", "same_lower", "valid", 1, ((0, 1), (1, 0))]),
        "dilation": t.pick([1] * 7 + [2]),
        "kernel": t.pick([3, 3, 3, 3, 5, 2, (1, 3)]),
    }


def pointwise(t, x):
    return t.conv(x, t.pick(CHANNELS), 1, t.scheme(x), bias=t.chance(0.8))


def conv(t, x):
    groups = t.pick([g for g in (1, 1, 1, 1, 2, 4) if x.dims[3] % g == 0])
    outputs = -(-t.pick(CHANNELS) // groups) * groups
    return t.conv(x, outputs, scheme=t.scheme(x), groups=groups, **_window(t))


def conv3x3(t, x):
    return t.conv(x, t.pick([x.dims[3], 64]), 3, t.scheme(x), padding=1)


def depthwise(t, x):
    outputs = x.dims[3] * t.pick([1] * 7 + [2])
    return t.conv(x, outputs, scheme=t.scheme(x), groups=x.dims[3], **_window(t))


def transposed_conv(t, x):
    return t.conv(x, t.pick(CHANNELS), scheme=t.scheme(x), op="conv_transpose2d", **_window(t))


def pool(t, x):
    geometry = {**_window(t), "kernel": t.pick([2, 3]), "dilation": 1, "ceil_mode": t.chance(0.2)}
    if t.chance(0.5):
        return x.max_pool2d(**geometry)
    return x.avg_pool2d(**geometry, count_include_pad=t.chance(0.5))


def resize(t, x):
    size = t.pick([(x.dims[1] * 2, x.dims[2] * 2), (5, 7)])
    return t.pick([x.resize_bilinear, x.resize_nearest])(size)


def pad_image(t, x):
    sides = [[t.random.randint(0, 2) for _ in range(2)] for _ in range(2)]
    return x.pad([(0, 0), *sides, (0, 0)], t.pick([0, 0, 1]))


def inverted_residual(t, x):
    y = t.conv(x, x.dims[3] * t.pick([1, 2, 4]), 1, t.scheme(x))
    y = activation(t, depthwise(t, activation(t, y)))
    y = t.conv(y, x.dims[3], 1, t.scheme(y))
    return y.add(x, quant=t.quant_like(x)) if y.dims == x.dims else y


def excite(t, x):
    gate = t.conv(x.mean((1, 2), keepdims=True), x.dims[3], 1, t.scheme(x))
    return x.multiply(gate.sigmoid(quant=t.quant_like(gate)), quant=t.quant_like(x))


def channels_first(t, x):
    y = t.pick([activation, binary, join])(t, x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
    t.fixed_size(y, 3)
    return y


def branches(t, x):
    return pointwise(t, x).concatenate(x[..., : -(-x.dims[3] // 2)], conv3x3(t, x), axis=3)


def requantize(t, x):
    dtype = t.pick(["qint8", "quint8"])
    return x.dequantize() if x.quant and t.chance(0.3) else x.quantize(t.quant(dtype), dtype[1:])


def dense(t, x, outputs=None):
    t.fixed_size(x, -1)
    scheme = (
        t.scheme(x) if x.quant or t.chance(0.8) else t.pick(["dyn_w8", "dyn_w4b32", "f32_w4b32"])
    )
    x = x.quantize_dynamic() if SCHEMES[scheme].x == "dynamic" else x
    return t.dense(x, outputs or t.pick(CHANNELS), scheme, bias=t.chance(0.8))


def matmul(t, x):
    depth = t.fixed_size(x, -1)
    if x.ndim > 1 and t.chance(0.5):
        return x @ t.partner(x).broadcast_to(x.dims).swapaxes(-1, -2) / depth
    return x @ t.weights((depth, t.pick(CHANNELS)), t.pick(["f32", "f32_runtime"]), axis=1)


def norm(t, x):
    width = t.fixed_size(x, -1)
    return t.pick([x.layer_norm, x.rms_norm])(*[t.data(width)] * t.random.randint(0, 2))


def feed_forward(t, x):
    return x + dense(t, activation(t, dense(t, x)), t.fixed_size(x, -1))


def attention(t, x):
    shared, depth = t.pick([1, 2, 3]), t.pick([4, 8, 17, 32])
    heads = shared * t.pick([1, 1, 2])
    q, k, v = (dense(t, x, n * depth).split_dim(2, (n, depth)) for n in (heads, shared, shared))
    if depth % 2 == 0 and t.chance(0.3):
        table = t.data((128, depth), span=(-1, 1))
        q, k = q.rope(table), k.rope(table)
    q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
    shape = t.pick([(x.dims[0], 1, 1, x.dims[1]), (x.dims[1],) * 2])
    if heads == shared and t.chance(0.4):
        mixed = (q @ k.swapaxes(2, 3) * depth**-0.5 + t.input(shape)).softmax() @ v
    else:
        mask = t.input(shape, t.pick(["bool", "float32"])) if t.chance(0.5) else None
        mixed = q.attention(k, v, mask, causal=t.chance(0.4) and ("start", "end")[q.shape[-1] % 2])
    return x + dense(t, mixed.swapaxes(1, 2).fuse_dims(2, 2), t.fixed_size(x, -1))


def softmax(t, x):
    return t.pick([x.softmax, x.log_softmax])(t.axis(x), quant=t.quant_like(x))


def reduce(t, x):
    axes = [axis for axis in range(x.ndim) if t.chance(0.4)]
    return t.pick([x.sum, x.mean, x.mean, x.max, x.min])(axes, keepdims=t.chance(0.6))


def scan(t, x):
    axis = t.axis(x)
    if t.chance(0.5):
        return x.cumsum(axis)
    return x.take_along_axis(x.argmax(axis, keepdims=True), axis)


def transpose(t, x):
    return x.transpose(t.random.sample(range(x.ndim), x.ndim))


def reshape(t, x):
    axis = t.axis(x)
    if t.chance(0.4):
        return x.fuse_dims(axis, 2)
    size = t.fixed_size(x, axis)
    return x.split_dim(axis, (t.pick([n for n in range(1, size + 1) if size % n == 0]), -1))


def index(t, x):
    keys = [slice(None)] * 5 + [slice(1, None), slice(None, -1), slice(None, None, 2)]
    keys += [slice(None, None, -1), slice(2, 5), 0, -1, None]
    return x[tuple(t.pick(keys) for _ in range(x.ndim))]


def join(t, x):
    others = [t.partner(x).broadcast_to(x.dims) for _ in range(t.random.randint(1, 2))]
    first, *rest = t.random.sample([x, *others], len(others) + 1)
    return t.pick([first.concatenate, first.concatenate, first.stack])(*rest, axis=t.axis(x))


def pad(t, x):
    widths = [[t.pick([0, 0, 1, 2]) for _ in range(2)] for _ in range(x.ndim)]
    return x.pad(widths or 0, 1, mode=t.pick(["constant", "constant", "edge", "reflect"]))


def repeat(t, x):
    return x.tile([t.pick([1, 1, 2, 3]) for _ in range(t.random.randint(1, x.ndim + 1))])


def gather(t, x):
    axis = t.axis(x)
    size, shape = t.fixed_size(x, axis), t.pick([(), (3,), (2, 2)])
    return x.take(
        t.pick([t.input, t.data])(shape, t.pick(["int32", "int64"]), (-size, size - 1)), axis
    )


def scatter(t, x):
    """The updates may be a view of x, and the old x may be read afterwards."""

    def indices(size):
        dtype = t.pick(["int32", "int64"])
        return t.pick([t.input, t.data])(shape, dtype, (-size, size - 1))

    shape, parts = t.pick([(), (3,), (2, 2), (11,)]), [np.s_[:], np.s_[1:], np.s_[::-2], 0]
    key = tuple(
        indices(size) if isinstance(size, int) and size and t.chance(0.3) else t.pick(parts)
        for size in x.dims
    )
    methods = ["set", "set", "max", "min", *["add"] * 2 * (x.dtype != bool and not x.quant)]
    updates = x.flip()[key] if t.chance(0.4) else t.partner(x[key])
    result = getattr(x.at[key], t.pick(methods))(updates)
    return result.maximum(x, quant=t.quant_like(x)) if t.chance(0.2) else result


def arithmetic(t, x):
    bits = ["floor_divide", "remainder", "bitwise_xor", "bitwise_and", "right_shift", "left_shift"]
    return getattr(x, t.pick(ARITHMETIC + bits * (x.dtype.name not in FLOATS)))(t.partner(x))


def convert(t, x):
    # Narrow floats would overflow on the results of wide integer arithmetic.
    dtype = t.pick(DTYPES)
    return (x.clip(0, 9) if dtype in FLOATS and x.dtype.kind == "i" else x).astype(dtype)


IMAGE_STEPS = [
    *[activation] * 4,
    *[pointwise, conv, conv3x3, depthwise, binary, inverted_residual] * 2,
    *[transposed_conv, pool, resize, pad_image, excite, channels_first, branches, scatter],
]
SHAPE_STEPS = [transpose, reshape, index] * 2 + [join, pad, repeat, gather, scatter]
MIXED_STEPS = [*SHAPE_STEPS, *[unary, binary] * 4, activation, divide, select, scale_and_shift]
MIXED_STEPS += [reduce, reduce, scan, softmax, norm, dense, matmul]


def _image(t, dtype):
    shape = t.size("batch", 1, 3), t.size("height", 4, 30), t.size("width", 4, 30)
    return t.input((*shape, t.pick(CHANNELS)), dtype)


def convolutional(t):
    t.grow(_image(t, "float32"), [*IMAGE_STEPS, scale_and_shift, norm])


def quantized(t):
    t.grow(_image(t, t.pick(["qint8", "quint8"])), [*IMAGE_STEPS, requantize, requantize, dense])
    if t.chance(0.3):
        t.grow(t.values[-1], [*SHAPE_STEPS, softmax, reduce, dense, binary])


def transformer(t):
    shape, width = (t.size("batch", 1, 3), t.size("tokens", 1, 70)), t.pick(CHANNELS[3:])
    if t.chance(0.3):
        x = t.builder.gather(t.data((50, width)), t.input(shape, "int64", (0, 49)))
    else:
        x = t.input((*shape, width))
    t.grow(x, [attention, attention, feed_forward, norm, norm, norm, dense, binary, activation])


def _tensor(t, dtype):
    rank = t.random.randint(0, 5)
    limit = [1, 3000, 130, 30, 12, 7][rank]
    t.view = t.pick([*VIEWS, *[None] * 20])
    return t.input([t.size(f"n{axis}", 1, limit) for axis in range(rank)], dtype)


def mixed(t):
    t.grow(_tensor(t, "float32"), MIXED_STEPS)


def typed(t):
    steps = [*SHAPE_STEPS, *[arithmetic] * 6, *[convert] * 5, select, reduce, scan, activation]
    t.grow(_tensor(t, t.pick(DTYPES)), steps)


FAMILIES = [convolutional, transformer, mixed, quantized, typed, convolutional, mixed]


def generate(seed):
    """A graph, and a list of arrays for its inputs for each of up to three runs."""
    t = Generator(seed)
    FAMILIES[seed % len(FAMILIES)](t)
    graph, runs = t.finish(), []
    for _ in range(3 if t.sizes else 1):
        # Some sizes suit no run: a window may outgrow its image.
        with contextlib.suppress(xg.Error):
            specialize(graph, t.sizes)
            shapes = [t.fixed(port.value.dims) for port in graph.inputs]
            runs.append(list(map(np.resize, t.arrays, shapes)))
        t.sizes = {name: t.pick([size, size + 1, size + 3, 1]) for name, size in t.sizes.items()}
        if "batch" in t.sizes and t.chance(0.2):
            t.sizes["batch"] = 0
    return graph, runs
