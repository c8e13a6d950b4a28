"""A golden test. It fails when the graph or its results change, and says how.

pytest examples/test_golden.py                    compares with examples/golden/
pytest examples/test_golden.py --xgraph-update    rewrites those files
"""

import numpy as np

import xgraph as xg


def pattern(*shape):
    """Numbers that are the same on every machine and with every version of NumPy."""
    return (np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 7 - 3) / 8


def classifier():
    b = xg.Builder()
    image = b.input("image", ("batch", 8, 8, 1))
    features = image.conv2d(pattern(3, 3, 3, 1), pattern(3), padding="same").relu()
    return b.output("probs", features.mean((1, 2)).fully_connected(pattern(4, 3)).softmax()).build()


def test_classifier(xgraph_golden):
    images = np.linspace(-4, 4, 128, dtype=np.float32).reshape(2, 8, 8, 1)
    xgraph_golden(classifier(), {"image": images}, format="text")
