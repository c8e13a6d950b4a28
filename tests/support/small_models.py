"""Small float graphs for the tests of the tools."""

import numpy as np

import xgraph as xg


def normal(*shape, seed=0):
    """Scaled so that a layer keeps the size of its input."""
    numbers = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return numbers / np.float32(np.prod(shape[1:]) ** 0.5)


def graph_of(function, shape=("batch", 64), dtype=np.float32):
    b = xg.Builder()
    return b.output("y", function(b.input("x", shape, dtype))).build()


def dense(n=64):
    return graph_of(lambda x: x.fully_connected(normal(n, n)), ("batch", n))


def mlp():
    def layers(x):
        hidden = x.fully_connected(normal(96, 64), normal(96)).relu()
        return hidden @ normal(10, 96).T + normal(10)

    return graph_of(layers)


def cnn():
    def layers(x):
        x = (x.conv2d(normal(16, 3, 3, 3), padding="same") * normal(16) + normal(16, seed=1)).relu()
        x = x.max_pool2d(2)
        y = x.depthwise_conv2d(normal(16, 3, 3, 1), normal(16), padding="same").relu6()
        x = (x + y.conv2d(normal(16, 1, 1, 16))).relu()
        return x.mean((1, 2)).fully_connected(normal(10, 16), normal(10))

    return graph_of(layers, ("batch", 12, 12, 3))


def samples(graph, count=4, batch=8, seed=0):
    return [xg.random_inputs(graph, {"batch": batch}, seed=seed + i) for i in range(count)]


def line_of(graph, name):
    """The line of the text form that a name such as "conv2d:4" points to."""
    return graph.to_text(brief=True).splitlines()[int(name.rpartition(":")[2]) - 1]
