"""TEMPORARY reference-only session."""

import numpy as np

from xgraph import reference
from xgraph.rewrite.specialize import sizes_of, specialize


class Session:
    def __init__(self, graph, *, device="cpu", threads=None, precision="float32", cache=None):
        self.graph = graph

    def __call__(self, *arrays):
        out = reference.run(
            specialize(self.graph, sizes_of(self.graph, [np.shape(a) for a in arrays])),
            [np.asarray(a) for a in arrays],
        )
        return out[0] if len(out) == 1 else tuple(out)

    def run(self, inputs):
        out = self(*[inputs[p.name] for p in self.graph.inputs])
        return dict(
            zip([p.name for p in self.graph.outputs], out if isinstance(out, tuple) else [out])
        )
