"""Fourier transforms, random numbers, resizing with wide filters, and convolutions of volumes."""

from collections.abc import Iterator
from operator import methodcaller

import numpy as np

from benchmarks.case import Case, normal
from benchmarks.measure import channels_first
from benchmarks.peer_files import Node

# A power of two, a prime, seconds of speech, and the height of a photograph.
SIZES = {"small": (1 << 10, 1031, 1, 120), "large": (1 << 20, 100_003, 30, 3000)}

_FRAME, _HOP = 400, 160  # Whisper's.
_WINDOW = np.hanning(_FRAME).astype(np.float32)


def cases(power: int, prime: int, seconds: int, height: int) -> Iterator[Case]:
    for name, length in ("rfft", power), ("rfft prime", prime):
        x = normal(1, length, 1)
        yield Case(name, [x], lambda x: x[..., 0].rfft(), numpy=_rfft)
    yield Case(
        "irfft", [normal(100 * seconds, 257, 2)], methodcaller("irfft"), numpy=_irfft, onnx=False
    )
    yield Case(
        "stft",
        [normal(1, 16_000 * seconds, 1)],
        lambda x: x[..., 0].stft(_FRAME, _HOP, _WINDOW),
        numpy=_stft,
        onnx=Node("STFT", 0, np.array(_HOP), _WINDOW),
    )
    for name in "random_uniform", "random_normal":
        yield Case(name, [np.array([7])], methodcaller(name, (power >> 10, 1 << 10)), onnx=False)
    photograph = np.random.default_rng(0).integers(
        0, 256, (1, height, height * 4 // 3, 3), np.uint8
    )
    side = height * 16 // 75
    for name in "resize_bilinear", "resize_cubic":
        resize = methodcaller(name, side, antialias=True)
        yield Case(f"{name} antialiased uint8", [photograph], resize, onnx=False)
    yield Case(
        "resize_cubic",
        [normal(1, 37, 37, 384)],
        methodcaller("resize_cubic", side // 10),
        images=True,
        onnx=Node(
            "Resize", 0, None, None, np.int64([1, 384, side // 10, side // 10]), mode="cubic"
        ),
    )
    filter = normal(35, 3, 3, 3, 19)
    yield Case(
        "conv3d",
        [normal(1, seconds + 2, 15, 17, 19)],
        methodcaller("conv3d", filter),
        images=True,
        onnx=Node("Conv", 0, channels_first(filter)),
    )


def _rfft(x: np.ndarray) -> np.ndarray:
    return np.fft.rfft(x[..., 0])[..., None].view(np.float32)


def _irfft(x: np.ndarray) -> np.ndarray:
    return np.fft.irfft(x.view(np.complex64)[..., 0])


def _stft(x: np.ndarray) -> np.ndarray:
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], _FRAME, 1)[:, ::_HOP]
    return _rfft((frames * _WINDOW)[..., None])
