"""Random numbers, Fourier transforms, resizing with filters, and convolutions of volumes."""

import numpy as np

from op_cases.table import cases


@cases(op=["random_uniform", "random_normal"], dtype=["float32", "float16", "bfloat16"])
def random(t, op, dtype):
    seed = t.feed(np.int64(-5))
    return [getattr(seed, op)(shape, dtype) for shape in [(), (0, 3), (3, 5, 37)]]


@cases()
def fresh_seeds_cancel(t):
    seeds = t.builder.fresh_seed(), t.builder.fresh_seed(1)
    return [t.input((3,), "int64") + seed - seed for seed in seeds]


@cases(settings=[{}, {"stride": 2, "padding": "same"}, {"groups": 2, "dilation": 2, "padding": 1}])
def conv3d(t, settings):
    filter = t.data((6, 3, 2, 3, 4 // settings.get("groups", 1)))
    return t.input((2, 5, 6, 7, 4)).conv3d(filter, t.data((6,)), **settings)


@cases(n=[1, 2, 20, 127, 400, 405, 1031, 2 * 257, 6000])
def rfft(t, n):
    return t.input((2, 3, n)).rfft()


@cases(n=[None, 1, 7, 30, 201])
def irfft(t, n):
    return t.input((3, 9, 2)).irfft(n)


@cases((35, 420), (17, 64), (5, 315), (1, 2048), (9, 12_000), (3, 286), (2, 100_000))
def fourier_of_small_factors(t, rows, n):
    """The imaginary parts of the bins that mirror themselves are ignored."""
    bins = t.data((rows, n // 2 + 1, 2))
    bins[:, 0, 1] = np.nan
    return [t.input((rows, n + 3))[:, 3:].rfft(), t.feed(bins).irfft(n)]


@cases(dtype=["float32", "float16"], hop=[1, 5, 30])
def stft(t, dtype, hop):
    x = t.input((2, 99), dtype)
    return [x.stft(20, hop, np.hanning(20).astype(dtype)), x.frames(7, hop), x[:0].stft(4, hop)]


@cases(op=["resize_cubic", "resize_bilinear"], channels=[1, 3, 37], antialias=[False, True])
def resize_with_filter(t, op, channels, antialias):
    resize = getattr(t.input((2, 13, 29, channels)), op)
    return [resize(size, antialias=antialias) for size in [(5, 7), (13, 41), (30, 29), (0, 1)]]


@cases(channels=[1, 3, 70], size=[(10, 18), (5, 18), (10, 9)])
def resize_bytes(t, channels, size):
    """Doubling is exact, so no result lies next to a tie."""
    return t.input((2, 5, 9, channels), "uint8").resize_bilinear(size)


@cases()
def resize_cubic_keeps_infinities_in_place(t):
    x = t.data((1, 9, 9, 2))
    x[0, 1, 1] = np.inf, np.nan
    return t.feed(x).resize_cubic((17, 17), coordinates="align_corners")
