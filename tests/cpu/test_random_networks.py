"""Short networks that mix every kind of layer, on tensors large enough to be chained and tiled.

Every real value is a small whole number, so that no rounding is in doubt and one wrong byte shows.
XGRAPH_FULL_TESTS=1 runs thousands of them.
"""

import math

import numpy as np
import pytest
import sampling
from devices import CPUS, REFERENCE
from fuzz import l2_cache_of
from guard_pages import run_guarded
from promises import results_of
from sketch import int4

import xgraph as xg

SEEDS = range(5000) if sampling.FULL else sampling.sample(range(300), 2)
CHANNELS = 1, 2, 3, 6, 8, 15, 16, 17, 24, 31, 32, 33, 40, 48, 64, 65, 80, 96, 130, 144, 288, 520
WIDTHS = 1, 2, 3, 5, 7, 8, 13, 14, 16, 17, 28, 33, 49, 56, 100, 256, 257
KERNELS = (1, 1), (1, 1), (3, 3), (3, 3), (1, 3), (2, 2), (5, 5), (7, 1), (3, 5), (7, 7), (9, 3)
MOST_WEIGHTS = 400_000


def real(x):
    return x.dequantize() if x.quant else x


class Network:
    def __init__(self, seed):
        self.rng, self.builder = np.random.default_rng(seed), xg.Builder()
        self.share_of_bytes = self.pick(0, 0.5, 0.5, 1, 1)
        channels = self.pick(*CHANNELS)
        shapes = [self.image_shape(channels) for _ in range(self.pick(1, 1, 3))]
        if len(shapes) > 1:
            shapes += [(1, 1, 1, channels), (0, *shapes[0][1:])]
            self.rng.shuffle(shapes)
        dtype, quant = np.float32, None
        if self.rng.random() < self.share_of_bytes:
            dtype = self.pick(np.int8, np.uint8)
            quant = self.quant(dtype)
        zero = int(quant.zero_point) if quant else 0
        self.images = [(self.rng.integers(-20, 20, s) + zero).astype(dtype) for s in shapes]
        declared = ("n", "h", "w", channels) if len(shapes) > 1 else shapes[0]
        x = self.builder.input("x", declared, dtype, quant=quant)
        layers = [self.plain, self.depthwise, self.residual, self.activation, self.view] * 2
        layers += [self.grouped, self.transposed, self.dynamic, self.pool, self.join, self.rotate]
        for index in range(self.rng.integers(1, 6)):
            if index and self.rng.random() < 0.1:
                self.builder.output(f"y{index}", x)
            x = self.pick(*layers)(x)
        self.graph = self.builder.output("y", self.pick(x, real(x))).build()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def image_shape(self, channels):
        width = self.pick(*WIDTHS)
        height = int(self.rng.integers(1, 2 + min(40, 400 // width)))
        return self.pick(1, 1, 2, 3), height, width, channels

    def quant(self, dtype):
        return xg.Quant(1, int(self.rng.integers(-30, 30)) + 128 * (dtype == np.uint8))

    def in_bytes(self, x):
        dtype = self.pick(np.int8, np.uint8)
        return x if x.quant else x.quantize(self.quant(dtype), dtype)

    def bounded(self, x):
        """Small enough for bfloat16 to hold, in floats or in bytes."""
        if x.quant:
            return x
        x = x.clamp(*self.pick((0, 6), (-9, 9), (2, 30), (-40, -3), (-50, 50)))
        return self.in_bytes(x) if self.rng.random() < self.share_of_bytes else x

    def sparse_signs(self, shape):
        kept = self.rng.random(shape) < 4 / math.prod(shape[1:])
        return (self.rng.choice([-1, 1], shape) * kept).astype(np.float32)

    def conv(self, x, outputs, groups=1, kernel=None, op="conv2d", **options):
        shape = outputs, *(kernel or self.pick(*KERNELS)), x.shape[3] // groups
        if math.prod(shape) > MOST_WEIGHTS:
            shape = outputs, 1, 1, shape[3]
        options = {"padding": "same", "dilation": self.pick(*[1] * 12, 2, (1, 2))} | options
        if self.rng.random() < self.share_of_bytes:
            x = self.in_bytes(x)
            weights, bias = self.byte_weights(shape), self.rng.integers(-999, 999, outputs, "i4")
            options["quant"] = self.quant(x.dtype)
        else:
            x = real(x)
            weights, bias = self.sparse_signs(shape), np.float32(self.rng.integers(-2, 3, outputs))
            if self.rng.random() < 0.2:
                weights = self.builder.constant(int4(weights), quant=xg.Quant(1))
        return getattr(x, op)(weights, self.pick(None, bias), groups=groups, **options)

    def byte_weights(self, shape):
        dtype = self.pick(np.int8, np.int8, np.uint8)
        middle = 128 * (dtype == np.uint8)
        scales = self.rng.uniform(0.5, 2, shape[0]) / 70 / math.prod(shape[1:]) ** 0.5
        zero_points = middle + self.pick(0, 0, 1) * self.rng.integers(-9, 9, shape[0])
        array = (self.rng.integers(-128, 128, shape) + middle).astype(dtype)
        return self.builder.constant(array, quant=xg.Quant(scales, zero_points, axis=0))

    def resizing_conv(self, x, outputs, groups=1):
        kernel = self.pick(*KERNELS)
        lopsided = (2 * kernel[0], self.pick(0, 1)), (self.pick(0, 2), 2 * kernel[1])
        stride, padding = self.pick(1, 1, 2, (1, 2), (2, 1), 3), self.pick(*["same"] * 3, lopsided)
        return self.bounded(self.conv(x, outputs, groups, kernel, stride=stride, padding=padding))

    def plain(self, x):
        return self.resizing_conv(x, self.pick(*CHANNELS))

    def depthwise(self, x):
        channels = x.shape[3]
        return self.resizing_conv(x, channels * self.pick(1, 1, 1, 2 + (channels < 99)), channels)

    def grouped(self, x):
        groups = self.pick(*[count for count in (1, 2, 3, 4, 8) if x.shape[3] % count == 0])
        return self.resizing_conv(x, groups * self.pick(1, 5, 9, 16, 20, 33), groups)

    def transposed(self, x):
        kernel, stride = self.pick((1, 1), (2, 2), (3, 3)), self.pick(1, 2, (1, 2))
        outputs = self.pick(*CHANNELS[:15])
        return self.bounded(
            self.conv(x, outputs, 1, kernel, "conv_transpose2d", stride=stride, padding=0)
        )

    def residual(self, x):
        y, channels = x, x.shape[3]
        if self.pick(False, True, True):
            y = self.bounded(self.conv(y, self.pick(*CHANNELS), kernel=(1, 1)))
        if self.pick(False, True):
            y = self.bounded(self.conv(y, y.shape[3], y.shape[3]))
        y = self.conv(y, channels, math.gcd(channels, y.shape[3]) if self.pick(0, 0, 1) else 1)
        if x.quant and x.dtype == y.dtype and self.pick(False, True):
            return y.add(x, quant=x.quant)
        return self.bounded(real(y) + real(self.pick(x, x, x, x[:, ::-1], x[:, :1])))

    def dynamic(self, x):
        """Channels that hold the ends of int8 give each row a scale of 1. They weigh nothing."""
        channels, rest = x.shape[3], ((0, 0),) * 3
        rows = self.bounded(real(x)).dequantize().pad((*rest, (0, 1)), 127)
        rows = rows.pad((*rest, (0, 32 - (channels + 1) % 32)), -128)
        signs = self.sparse_signs((self.pick(*CHANNELS), rows.shape[3]))
        signs[:, channels:] = 0
        blocks = xg.Quant(np.ones((len(signs), rows.shape[3] // 32)), block=32)
        stored, quant = self.pick((np.int8(signs), xg.Quant(1)), (int4(signs), blocks))
        weights = self.builder.constant(stored, quant=quant)
        return self.bounded(rows.quantize_dynamic().fully_connected(weights))

    def activation(self, x):
        return self.bounded(abs(real(x) - 3) * 2 - 11)

    def pool(self, x):
        options = {"stride": self.pick(1, 2), "padding": "same"}
        if self.pick(False, True, True):
            return x.max_pool2d(self.pick(2, 3), **options)
        return self.bounded(real(x).avg_pool2d(2, count_include_pad=True, **options) * 4)

    def view(self, x):
        return self.pick(
            x[:, ::-1],
            x[:, :, ::-1],
            x[:, ::2],
            x[..., x.shape[3] // 3 :],
            x[..., :1],
            x.swapaxes(1, 2),
            x.pad(((0, 0), (1, 2), (2, 1), (0, self.pick(0, 3)))),
        )

    def join(self, x):
        other = self.pick(self.bounded(self.conv(x, self.pick(*CHANNELS))), self.activation(x))
        if x.quant and other.quant:
            x = real(x).quantize(other.quant, other.dtype)
            return other.concat(x, axis=3)
        return real(other).concat(real(x), axis=3)

    def rotate(self, x):
        a = real(x)
        b = a[:, :, ::-1]
        cos, sin = map(self.builder.constant, np.float32(self.rng.integers(-1, 2, (2, x.shape[3]))))
        first, second = a * cos - b * sin, a * sin + b * cos
        return self.bounded(first.concat(self.pick(second, second[:, ::-1]), axis=3))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_network(seed, tmp_path):
    network = Network(seed)
    reference = REFERENCE(network.graph)
    runs = [(image, results_of(reference, [image])) for image in network.images]
    for cpu in CPUS:
        options = {
            "threads": network.pick(1, 2, 3, 4, 5, 7),
            "precision": network.pick("float32", "bfloat16"),
            "optimize": network.pick(False, *[True] * 9),
            "cache": network.pick(None, None, None, tmp_path / cpu.name),
        }
        with l2_cache_of(network.pick(4 << 10, 32 << 10, 256 << 10, 2 << 20)):
            for _ in range(2 if options["cache"] else 1):
                session = cpu(network.graph, **options)
                for image, expected in runs:
                    _check(session, network, image, expected, f"{cpu}, {options}")


def _check(session, network, image, expected, label):
    # Fractions make the order of a sum matter. NaN then leaves what must not be read again.
    floats = image.dtype == np.float32
    noisy = image * np.float32(0.377) if floats else ~image
    repeats = {b"".join(y.tobytes() for y in results_of(session, [noisy])) for _ in range(3)}
    assert len(repeats) == 1, label
    if floats:
        session(image * np.nan)
    results = run_guarded(session, network.graph, [image], expected, network.pick(False, True))
    for result, wanted in zip(results, expected, strict=True):
        # Winograd's algorithm is not exact.
        assert abs(np.float32(result) - wanted).max(initial=0) < 0.25, label
