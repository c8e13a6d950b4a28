"""Builds a test graph together with seeded data for its inputs."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

import xgraph as xg
from xgraph.ir import dims
from xgraph.ir.dtypes import BY_NAME, integer_range

FLOATS = ["float32", "float16", "bfloat16"]
INTEGERS = ["int32", "int64", "int8", "uint8"]
NUMBERS = FLOATS + INTEGERS
DTYPES = [*NUMBERS, "bool"]
QUANTIZED = ["qint8", "quint8"]


class Scheme(NamedTuple):
    """The types in a convolution or matrix product."""

    x: str
    weights: str
    #: "tensor", "channel", or a block size.
    scales: str | int = "channel"
    bias: str = "float32"
    quantized_result: bool = False
    symmetric: bool = True
    constant: bool = True


SCHEMES = {
    "f32": Scheme("float32", "float32"),
    "f32_runtime": Scheme("float32", "float32", constant=False),
    "f16": Scheme("float16", "float16", bias="float16"),
    "bf16": Scheme("bfloat16", "bfloat16", bias="bfloat16"),
    "f32_w16": Scheme("float32", "float16"),
    "f32_wbf16": Scheme("float32", "bfloat16"),
    "f16_w32": Scheme("float16", "float32"),
    "f32_w8": Scheme("float32", "int8"),
    "f32_w4": Scheme("float32", "int4"),
    "f32_w4b32": Scheme("float32", "int4", 32),
    "f32_w4b16_asym": Scheme("float32", "int4", 16, symmetric=False),
    "f16_w4b32": Scheme("float16", "int4", 32),
    "s8": Scheme("qint8", "int8", "channel", "int32", True),
    "s8_tensor": Scheme("qint8", "int8", "tensor", "float32", True),
    "s8_asym": Scheme("qint8", "int8", "channel", "int32", True, symmetric=False),
    "s8_runtime": Scheme("qint8", "int8", "tensor", "int32", True, False, constant=False),
    "s8_w4": Scheme("qint8", "int4", "channel", "int32", True),
    "s8_to_f32": Scheme("qint8", "int8"),
    "s8_wf32": Scheme("qint8", "float32"),
    "u8": Scheme("quint8", "uint8", "tensor", "int32", True, symmetric=False),
    "u8_ws8": Scheme("quint8", "int8", "channel", "qint32", True),
    "u8_to_f32": Scheme("quint8", "int8", bias="int32"),
    "dyn_w8": Scheme("dynamic", "int8"),
    "dyn_wu8": Scheme("dynamic", "uint8", "tensor", symmetric=False),
    "dyn_w4": Scheme("dynamic", "int4"),
    "dyn_w4b32": Scheme("dynamic", "int4", 32),
    "dyn_w4b128_asym": Scheme("dynamic", "int4", 128, symmetric=False),
}
UNBLOCKED = [name for name, scheme in SCHEMES.items() if isinstance(scheme.scales, str)]

#: For each kind of view: the array to feed, and the ops that turn it back into the wanted one.
VIEWS = {
    "transposed": (lambda a: a.T, lambda x: x.T),
    "reversed": (np.flip, lambda x: x.flip()),
    "sliced": (
        lambda a: np.pad(a, [(1, 2)] * a.ndim, "wrap") if a.ndim else a,
        lambda x: x[(slice(1, -2),) * x.ndim],
    ),
    "stepped": (lambda a: np.stack([np.flip(a), a], -1), lambda x: x[..., 1]),
    "broadcast": (lambda a: a, lambda x: x[..., :1].broadcast_to(x.dims) if x.ndim else x),
    "joined": (lambda a: a, lambda x: x[..., 1:].concat(x[..., :1], axis=-1) if x.ndim else x),
}


class Sketch:
    """A dtype here is a name: one of NumPy's, or "qint8" or "quint8" for a quantized value."""

    def __init__(self, seed):
        self.builder = xg.Builder()
        self.rng = np.random.default_rng(seed)
        self.arrays = []
        #: The sizes of dynamic dimensions.
        self.sizes = {}
        #: One of VIEWS, through which every input then passes.
        self.view = None

    def fixed(self, shape):
        return tuple(dims.evaluate(dim, self.sizes) for dim in dims.as_shape(shape))

    def data(self, shape, dtype="float32", span=None):
        """Normal floats, or small integers; uniform over `span`, if that is given."""
        shape = self.fixed(shape)
        if dtype in FLOATS:
            array = self.rng.uniform(*span, shape) if span else self.rng.standard_normal(shape)
        else:
            low, high = span or {"bool": (0, 1), "uint8": (0, 255)}.get(dtype, (-128, 127))
            array = self.rng.integers(low, high, shape, endpoint=True)
        return np.asarray(array).astype(BY_NAME[dtype])

    def feed(self, array, quant=None, shape=None):
        """An input that will be given this array."""
        prepare, restore = VIEWS[self.view] if self.view else (np.asarray, lambda x: x)
        array = np.array(prepare(array), order="C")
        declared = array.shape if shape is None or self.view else shape
        value = self.builder.input(f"x{len(self.arrays)}", declared, array.dtype, quant=quant)
        self.arrays.append(array)
        return restore(value)

    def input(self, shape, dtype="float32", span=None):
        if dtype in QUANTIZED:
            return self.feed(self.data(shape, dtype[1:]), self.quant(dtype, 2), shape)
        return self.feed(self.data(shape, dtype, span), shape=shape)

    def quant(self, dtype, reach=3):
        """Parameters that cover about -reach to reach; None if `dtype` is not quantized."""
        if dtype not in QUANTIZED:
            return None
        middle = 128 if dtype == "quint8" else 0
        return xg.Quant(
            reach / 128 * self.rng.uniform(0.8, 1.2), middle + self.rng.integers(-20, 20)
        )

    def weights(self, shape, scheme="f32", axis=0, fan_in=None):
        """Weights that keep results near 1 in size. `axis` counts the output channels."""
        scheme = SCHEMES[scheme]
        spread = max(fan_in or math.prod(shape) // max(shape[axis], 1), 1) ** -0.5
        if scheme.weights in FLOATS:
            array, quant = (self.data(shape) * spread).astype(BY_NAME[scheme.weights]), None
        else:
            low, high = integer_range(BY_NAME[scheme.weights])
            array = self.data(shape, scheme.weights, (low, high))
            if isinstance(scheme.scales, int):
                count, how = (*shape[:-1], -(-shape[-1] // scheme.scales)), {"block": scheme.scales}
            else:
                count, how = (
                    (shape[axis], {"axis": axis}) if scheme.scales == "channel" else ((), {})
                )
            scale = self.rng.uniform(2, 4, count) * spread / (high - low)
            zero = (low + high + 1) // 2 + (not scheme.symmetric) * self.rng.integers(-3, 4, count)
            quant = xg.Quant(scale, zero, **how)
        return (
            self.builder.constant(array, quant=quant)
            if scheme.constant
            else self.feed(array, quant)
        )

    def bias(self, x, weights, scheme="f32"):
        scheme, count = SCHEMES[scheme], weights.shape[0]
        if scheme.bias in FLOATS:
            array, quant = self.data(count, scheme.bias), None
        else:
            array, quant = self.data(count, "int32", (-3000, 3000)), None
            if scheme.bias == "qint32":
                quant = xg.Quant(x.quant.scale * weights.quant.scale, axis=0)
        return (
            self.builder.constant(array, quant=quant)
            if scheme.constant
            else self.feed(array, quant)
        )

    def activations(self, shape, scheme, axes=1):
        dtype = SCHEMES[scheme].x
        return (
            self.input(shape).quantize_dynamic(axes)
            if dtype == "dynamic"
            else self.input(shape, dtype)
        )

    def result_quant(self, scheme):
        return self.quant(SCHEMES[scheme].x) if SCHEMES[scheme].quantized_result else None

    def layer(self, op, x, shape, scheme="f32", bias=True, **options):
        """Applies conv2d, conv_transpose2d or fully_connected, with new weights of this shape."""
        weights = self.weights(shape, scheme)
        offsets = self.bias(x, weights, scheme) if bias else None
        return getattr(x, op)(weights, offsets, quant=self.result_quant(scheme), **options)

    def conv(self, x, outputs, kernel=1, scheme="f32", op="conv2d", groups=1, **options):
        shape = (outputs, *np.broadcast_to(kernel, 2).tolist(), x.dims[3] // groups)
        return self.layer(op, x, shape, scheme, groups=groups, **options)

    def dense(self, x, outputs, scheme="f32", **options):
        return self.layer("fully_connected", x, (outputs, x.dims[-1]), scheme, **options)

    def build(self, results):
        for index, value in enumerate(results if isinstance(results, list | tuple) else [results]):
            self.builder.output(f"y{index}", value)
        return self.builder.build()


def graph_of(function, *arrays):
    """The graph that applies `function` to inputs like these arrays."""
    t = Sketch(0)
    return t.build(function(*map(t.feed, arrays)))


def evaluate(device, function, *arrays, **options):
    return device(graph_of(function, *arrays), **options)(*arrays)


def int4(values):
    return np.asarray(values).astype(ml_dtypes.int4)
