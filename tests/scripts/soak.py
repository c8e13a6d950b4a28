"""Checks that take too long, or too much memory, for CI.

python tests/scripts/soak.py leaks    a million runs, 10,000 sessions and 10,000 shapes
python tests/scripts/soak.py huge     tensors of more than 2^31 elements (needs 8 GB)
"""

import argparse
import gc
import mmap
from pathlib import Path

import numpy as np
from devices import CPUS, DEVICES
from sketch import Sketch

import xgraph as xg

#: How much memory may grow once it should have levelled off.
SLACK = 4 << 20


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def growth(action, count):
    """The bytes that stay resident after `count` calls of `action(n)`.

    A leak grows throughout, where a warm-up or an allocator jumps once, so the best third counts.
    """
    third, resident = count // 3, []
    for start in range(0, 4 * third, third):
        for n in range(start, start + third):
            action(n)
        resident.append(resident_bytes())
    return 3 * int(np.diff(resident).min())


def _layer(t, width):
    return t.build((t.builder.input("x", ("rows", width)) @ t.data((width, width))).tanh())


def runs(device):
    """Runs in each way that there is, a failing one included."""
    session, x = device(_layer(Sketch(0), 16)), np.ones((32, 16), "f")
    outputs = {"y0": np.empty_like(x)}

    def fail():
        try:
            session(x[:, :3].copy())
        except xg.Error:
            return

    ways = [
        lambda: session(x.copy()),
        lambda: session.run({"x": np.asfortranarray(x)}),
        lambda: session.bind({"x": x.copy()}, outputs)(),
        fail,
    ]
    return lambda n: ways[n % len(ways)]()


def sessions(device):
    graph, x = _layer(Sketch(0), 256), np.ones((64, 256), "f")
    return lambda n: device(graph, threads=2)(x)


def shapes(device):
    b, weights = xg.Builder(), Sketch(0).data((16, 64))
    rows = b.input("x", (256, 16))
    y = (rows @ weights).cumsum(0).sum() + b.input("changing", ("m", "n", 0)).sum()
    session, x = device(b.output("y", y).build()), np.ones((256, 16), "f")
    return lambda n: session(x, np.empty((n // 100, n % 100, 0), "f"))


def leaks(device):
    for make, count in (runs, 1_000_000), (sessions, 10_000), (shapes, 10_000):
        grown = growth(make(device), count)
        print(f"{count:,} {make.__name__}: {grown / 1024:+,.0f} KiB", flush=True)
        assert grown < SLACK


def huge(device):
    rows, width = 2**21 + 3, 1024
    x = np.ones((rows, width), np.int8)
    x[-2] = np.arange(width) % 100
    unit = xg.Quant(1)
    picks = xg.Builder().constant(np.eye(4, width, 7, np.int8), quant=unit)
    # Each has a function of the input, its quantization, and a test of the result.
    checks = {
        "add": (lambda v: v + 1, None, lambda y: (y[-3:] == x[-3:] + 1).all() and y.min() == 1),
        "flip": (lambda v: v.flip(), None, lambda y: (y[1] == x[-2, ::-1]).all() and y[-1].all()),
        "max": (lambda v: v.max(1), None, lambda y: y[-3:].tolist() == [1, 99, 1]),
        "argmax": (lambda v: v.argmax(), None, lambda y: y == (rows - 2) * width + 99),
        "take": (lambda v: v.take([-2, 0], 0), None, lambda y: (y == x[[-2, 0]]).all()),
        "fully_connected": (
            lambda v: v.fully_connected(picks, quant=unit),
            unit,
            lambda y: (y == x[:, 7:11]).all(),
        ),
    }
    for name, (function, quant, is_right) in checks.items():
        b = xg.Builder()
        graph = b.output("y", function(b.input("x", x.shape, x.dtype, quant=quant))).build()
        assert is_right(device(graph)(x)), name
        print(f"{name} of {x.size:,} elements is right", flush=True)


def main():
    devices = {device.name: device for device in DEVICES}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("check", choices=["leaks", "huge"])
    parser.add_argument("--device", choices=devices, default=CPUS[-1].name)
    arguments = parser.parse_args()
    {"leaks": leaks, "huge": huge}[arguments.check](devices[arguments.device])


if __name__ == "__main__":
    main()
