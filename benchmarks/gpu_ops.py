"""Large single ops on Vulkan, on device tensors, beside the device's measured limits."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

import xgraph as xg
from benchmarks import report
from xgraph import vulkan
from xgraph.tools.roofline import RATE_HEADER, timing

_RUNS = 10
_NOISE = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
_BYTE = xg.Quant(0.05)


def _normal(*shape: int, dtype: Any = np.float32, scale: float = 1) -> np.ndarray:
    return np.resize((_NOISE * scale).astype(dtype), shape)


class _Inputs:
    """Adds inputs to a graph, and uploads random data for them."""

    def __init__(self) -> None:
        self.builder, self.tensors = xg.Builder(), {}

    def __call__(self, *shape: int, dtype: Any = np.float32, quant: xg.Quant | None = None) -> Any:
        name, scale = f"x{len(self.tensors)}", 20 if np.dtype(dtype).kind == "i" else 1
        self.tensors[name] = vulkan.upload(_normal(*shape, dtype=dtype, scale=scale))
        return self.builder.input(name, shape, dtype, quant=quant)

    def half(self, *shape: int) -> Any:
        return self(*shape, dtype=np.float16)

    def byte(self, *shape: int) -> Any:
        return self(*shape, dtype=np.int8, quant=_BYTE)

    def weights(self, *shape: int, bits: int = 8, block: int | None = None) -> xg.Value:
        scales = np.full((shape[0], shape[-1] // block) if block else shape[0], 0.01)
        data = _normal(*shape, dtype=np.int8, scale=1.5).astype(
            ml_dtypes.int4 if bits == 4 else "i1"
        )
        return self.builder.constant(data, quant=xg.Quant(scales, axis=0, block=block))


def _chain(x: xg.Value, y: xg.Value) -> xg.Value:
    return (((x * y + 1).sigmoid() - x).abs() * 0.5 + y).relu()


def _cases() -> Iterator[tuple[str, Callable[[_Inputs], xg.Value]]]:
    n, image, heads = 4096, (64, 56, 56, 144), (4, 16, 1024, 64)
    yield "matmul 4096^3", lambda x: x(n, n) @ x(n, n)
    yield "matmul 4096^3, float16", lambda x: x.half(n, n) @ x.half(n, n)
    yield "matmul 4096^3, int8", lambda x: x.byte(n, n).matmul(x.byte(n, n), quant=_BYTE)
    yield "matmul 4001^3, float16", lambda x: x.half(4001, 4001) @ x.half(4001, 4001)
    yield "matmul 64 x 512^3, float16", lambda x: x.half(64, 512, 512) @ x.half(64, 512, 512)
    yield "dense 4096^3, float16", lambda x: x.half(n, n).fully_connected(_normal(n, n, dtype="f2"))
    yield "dense 1 x 8192^2", lambda x: x(1, 2 * n).fully_connected(_normal(2 * n, 2 * n))
    for rows in 1, 128:
        yield (
            f"dense {rows} x 4096^2, int4 blocks",
            lambda x, rows=rows: x(rows, n).fully_connected(x.weights(n, n, bits=4, block=32)),
        )
    yield (
        "dense 1 x 8192^2, int8",
        lambda x: x.byte(1, 2 * n).fully_connected(x.weights(2 * n, 2 * n)),
    )
    for name, dtype in ("conv 3x3", "f4"), ("conv 3x3, float16", "f2"):
        filter = _normal(256, 3, 3, 256, dtype=dtype)
        yield name, lambda x, w=filter: x(32, 56, 56, 256, dtype=w.dtype).conv2d(w, padding="same")
    yield (
        "conv 3x3, int8",
        lambda x: x.byte(32, 56, 56, 256).conv2d(
            x.weights(256, 3, 3, 256), padding="same", quant=_BYTE
        ),
    )
    yield (
        "conv, 32 groups",
        lambda x: x(32, 56, 56, 128).conv2d(_normal(128, 3, 3, 4), padding="same", groups=32),
    )
    yield (
        "transposed conv 4x4",
        lambda x: x(32, 56, 56, 128).conv_transpose2d(_normal(64, 4, 4, 128), stride=2),
    )
    for size in 3, 7:
        filter = _normal(144, size, size, 1)
        yield (
            f"depthwise {size}x{size}",
            lambda x, w=filter: x(*image).depthwise_conv2d(w, padding="same"),
        )
    yield (
        "depthwise 3x3, int8",
        lambda x: x.byte(*image).depthwise_conv2d(
            x.weights(144, 3, 3, 1), padding="same", quant=_BYTE
        ),
    )
    yield "attention", lambda x: x(*heads).attention(x(*heads), x(*heads))
    yield "attention, float16", lambda x: x.half(*heads).attention(x.half(*heads), x.half(*heads))
    yield (
        "attention, 1 query",
        lambda x: x(1, 32, 1, 128).attention(x(1, 32, n, 128), x(1, 32, n, 128)),
    )
    yield "chain of 8 ops", lambda x: _chain(x(1 << 26), x(1 << 26))
    yield "chain of 8 ops, float16", lambda x: _chain(x.half(1 << 26), x.half(1 << 26))
    yield "add, broadcast odd rows", lambda x: x(1 << 18, 131) + x(131)
    yield "add, int8", lambda x: x.byte(1 << 26).add(x.byte(1 << 26), quant=_BYTE)
    for name in "gelu", "tanh", "sin":
        yield name, lambda x, name=name: getattr(x(1 << 25), name)()
    yield "transpose", lambda x: x(2 * n, n).transpose((1, 0))
    yield "channels last to first", lambda x: x(*image).transpose((0, 3, 1, 2))
    yield "concatenate", lambda x: x(*image).concatenate(x(*image), axis=3)
    yield "gather rows", lambda x: x(1 << 16, 512).gather(np.arange(1 << 16) * 7919 % (1 << 16))
    yield "resize bilinear", lambda x: x(16, 56, 56, 144).resize_bilinear((112, 112))
    yield "max pool 3x3 / 2", lambda x: x(*image).max_pool2d(3, stride=2, padding=1)
    yield "average pool 3x3", lambda x: x(*image).avg_pool2d(3, stride=1, padding=1)
    yield "mean over pixels", lambda x: x(*image).mean((1, 2))
    yield "sum of all", lambda x: x(1 << 25).sum()
    for length in 37, 1024, 1 << 17:
        for name in "sum", "argmax", "cumsum", "softmax":
            shape = (1 << 25) // length, length
            yield f"{name}, rows of {length}", lambda x, s=shape, f=name: getattr(x(*s), f)(1)
    yield (
        "layer norm, rows of 768",
        lambda x: x(1 << 15, 768).layer_norm(_normal(768), _normal(768)),
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_ops", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the ops whose names hold one of these")
    words = parser.parse_args().words or [""]
    rows = [["op", "us", *(title.lstrip(">") for title in RATE_HEADER)]]
    for name, build in _cases():
        if not any(word in name for word in words):
            continue
        inputs, precision = _Inputs(), "float16" if "float16" in name else "float32"
        with xg.Session(
            inputs.builder.output("y", build(inputs)).build(), device="vulkan", precision=precision
        ) as session:
            limits = session.backend.roofline()
            executable, *ports = session.prepare(inputs.tensors)
            session.backend.wake()
            seconds = (
                statistics.median(executable.time(*ports, _RUNS, False) for _ in range(5)) / _RUNS
            )
            cells = timing(seconds, executable.steps(), limits).rate_cells()
        rows.append([name, f"{seconds * 1e6:.1f}", *cells])
    if len(rows) == 1:
        parser.error("no op has such a name")
    report.print_table(session.backend.description, rows)
    peaks = ", ".join(f"{kind} {rate / 1e12:.1f}" for kind, rate in limits.flops.items())
    print(f"\nPeak TFLOP/s: {peaks}. A large copy moves {limits.bandwidths[-1][1] / 1e9:.0f} GB/s.")


if __name__ == "__main__":
    main()
