"""Seeded random graphs in which every size that can be is dynamic, with runs of many sizes."""

import numpy as np
import random_graphs
from random_graphs import CHANNELS, FAMILIES, MIXED_STEPS, MOST_ELEMENTS, Generator

import xgraph as xg
from xgraph.compiler.specialize import specialize
from xgraph.ir import dims

#: Where a size's class, or a kernel's vector or panel, ends.
EDGES = [2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 63, 64, 65, 128]


class DynamicGenerator(Generator):
    def __init__(self, seed):
        super().__init__(seed)
        self.ranges, self.ties = {}, {}

    def size(self, name, low, high):
        self.sizes[name], self.ranges[name] = self.random.randint(low, high), (low, high)
        return name

    def some_size(self, x):
        """Arithmetic on one of the sizes at hand."""
        n = self.pick([*x.dims, *map(dims.named, self.sizes)])
        forms = n, n, n + 1, n // 2, n % 3, dims.minimum(n, 5), dims.floor(n * 0.7) + 1
        return self.pick(forms)

    def draw(self):
        def one(low, high):
            edges = [size for size in EDGES if low <= size <= high] or [low]
            return self.pick(
                [0, 1, 1, low, high, self.pick(edges), *[self.random.randint(low, high)] * 5]
            )

        return {name: one(*bounds) for name, bounds in self.ranges.items()}


def gram(t, x):
    """Both the columns and the terms of these products are dynamic."""
    x = x.tanh()
    if t.chance(0.3):
        x = x.quantize(t.quant("qint8"))
    square = x @ x.swapaxes(-1, -2) if t.chance(0.5) else x.swapaxes(-1, -2) @ x
    return square / (x.element_count + 1)


def positions(t, x):
    start, count = t.some_size(x), x.dims[-1] if x.ndim else 1
    return x + t.builder.arange(start, start + count).astype("f") / 99


def table_rows(t, x):
    depth, count = t.fixed_size(x, -1), t.some_size(x)
    table = t.builder.constant(t.data((700, depth)) / depth**0.5)
    rows = table[350 - count : 350 + count + 1]
    return x.fully_connected(rows) if t.chance(0.5) else x @ rows.T


def pad_to_multiple(t, x):
    axis, multiple = t.axis(x), t.pick([2, 4, 7])
    widths = [(0, 0)] * x.ndim
    missing = -x.dims[axis] % multiple if x.ndim else 0
    widths[axis : axis + 1] = [(missing // 2, missing - missing // 2)]
    return x.pad(widths, 2).split_dim(axis, (-1, multiple))


def crop(t, x):
    ends = t.pick([None, t.some_size(x)]), t.pick([None, t.some_size(x), -t.some_size(x)])
    return x[(slice(None),) * t.axis(x) + (slice(*ends, t.pick([1, 1, 2, -1])),)]


def another_name(t, x):
    """An input whose size must turn out to be 1, or else the same as one of x's."""
    name = f"other{len(t.sizes)}"
    if not x.ndim or not isinstance(x.dims[-1], dims.Symbolic):
        raise xg.Error("this step needs a dynamic axis")
    t.sizes[name] = t.fixed(x.dims)[-1]
    t.ties[name] = x.dims[-1]
    return x + t.input((name,))


def normalize(t, x):
    return t.pick([x.layer_norm, x.rms_norm, x.softmax])()


def resize_freely(t, x):
    return t.pick([x.resize_bilinear, x.resize_nearest])((t.some_size(x) + 1, t.some_size(x) + 1))


def attend_to_cache(t, x):
    heads, depth = t.pick([1, 2]), t.pick([4, 16, 32])
    q, k = (
        random_graphs.dense(t, x, n * depth).split_dim(2, (n, depth)).swapaxes(1, 2)
        for n in (heads * t.pick([1, 3]), heads)
    )
    past = t.input((x.dims[0], heads, t.size(f"past{len(t.sizes)}", 0, 90), depth))
    keys = past.concatenate(k, axis=2)
    mixed = q.attention(keys, keys.tanh(), causal=t.pick([False, "start", "end"]))
    return mixed.swapaxes(1, 2).fuse_dims(2, 2)


def sizes_as_data(t):
    steps = [gram, positions, table_rows, pad_to_multiple, crop, another_name, normalize]
    shape = [t.size(f"n{axis}", 1, 70 if axis else 3) for axis in range(t.random.randint(2, 3))]
    t.grow(t.input([*shape, *[t.pick(CHANNELS)] * t.chance(0.5)]), [*steps * 5, *MIXED_STEPS])


def signal(t):
    x = t.input((t.size("batch", 1, 2), 1, t.size("samples", 20, 3000), t.pick([1, 3, 16])))

    def along(t, x):
        t.fixed_size(x, 3)
        kernel, stride = (1, t.pick([2, 3, 10])), (1, t.pick([1, 2, 5]))
        padding = t.pick(["valid", "same"])
        return t.conv(x, t.pick([4, 16]), kernel, t.scheme(x), stride=stride, padding=padding)

    t.grow(x, [along, along, along, random_graphs.activation, random_graphs.excite, crop])


def images(t):
    shape = t.size("batch", 1, 2), t.size("height", 2, 40), t.size("width", 2, 40), t.pick(CHANNELS)
    t.grow(t.input(shape), [*random_graphs.IMAGE_STEPS, *[resize_freely] * 4])


def decoder(t):
    x = t.input((t.size("batch", 1, 2), t.size("tokens", 1, 40), 24))
    t.grow(x, [attend_to_cache, random_graphs.feed_forward, random_graphs.norm, positions])


DYNAMIC_FAMILIES = [*dict.fromkeys(FAMILIES), *[sizes_as_data] * 3, signal, images, decoder]


def generate(seed, count=8):
    """A graph, the inputs of runs that it takes, and those of runs that it refuses."""
    t = DynamicGenerator(seed)
    DYNAMIC_FAMILIES[seed % len(DYNAMIC_FAMILIES)](t)
    graph, runs, refused = t.finish(), [], []
    for _ in range(count):
        arrays = [
            np.resize(a, t.fixed(p.value.dims)) for a, p in zip(t.arrays, graph.inputs, strict=True)
        ]
        try:
            fixed = specialize(graph, {name: t.sizes[name] for name in graph.dynamic_dims})
            if all(value.element_count <= 4 * MOST_ELEMENTS for value in fixed.values):
                runs.append(arrays)
        except xg.Error:
            refused.append(arrays)
        t.sizes = t.draw()
        for name, size in t.ties.items():
            try:
                equal = max(dims.evaluate(size, t.sizes), 0)
            except xg.Error:
                equal = 0
            t.sizes[name] = t.pick([equal, equal, equal, 1, 5])
    return graph, runs, refused
