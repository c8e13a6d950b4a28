"""Builds a small network, runs it, and times it.

python examples/quickstart.py [cpu | vulkan]
"""

import sys

import numpy as np

import xgraph as xg

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
random = np.random.default_rng(0)
filters = random.standard_normal((16, 3, 3, 3), np.float32)
weights = random.standard_normal((4, 16), np.float32)

b = xg.Builder()
image = b.input("image", ("batch", 32, 32, 3))
features = image.conv2d(filters, stride=2, padding="same").relu().mean(axis=(1, 2))
graph = b.output("probs", features.fully_connected(weights).softmax()).build()

session = xg.Session(graph, device=device)
print(session(random.standard_normal((2, 32, 32, 3), np.float32)))
print(xg.bench(graph, batch=[1, 16], device=device, seconds=0.1))
