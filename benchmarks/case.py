"""A small computation, described once for each engine that can run it."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import xgraph as xg
from benchmarks import peer_files
from benchmarks.catalog import Arrays
from benchmarks.engines import Engine, LiteRt, Ncnn, NumPy, OnnxRuntime, OpenVino, XGraph
from benchmarks.measure import Workload, channels_first
from benchmarks.peer_files import Node

ENGINES = (XGraph, OnnxRuntime, OpenVino, Ncnn, LiteRt, NumPy)


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Sequence[np.ndarray]
    build: Callable[..., Any]  # From xgraph's input values to its result.
    tflite: Node | Sequence[Node] | None = None
    ncnn: Node | None = None
    numpy: Callable[..., np.ndarray] | None = None
    # True exports the graph. Where the export takes more operators than a model would, this is
    # the model's nodes, or False if ONNX has none for the op.
    onnx: bool | Node | Sequence[Node] = True
    # Whether the arrays are channels-last images. The ONNX and ncnn nodes are channels-first.
    images: bool = False
    tolerance: float = Workload.tolerance
    expected: np.ndarray | None = None  # By default, the result of xgraph's NumPy reference.

    def workload(self, folder: Path) -> Workload:
        """Writes the files to `folder`, over those of the previous case."""
        inputs = {f"x{index}": array for index, array in enumerate(self.inputs)}
        graph = _graph(inputs, self.build)
        if (expected := self.expected) is None:
            expected = xg.Session(graph, device="reference")(*self.inputs)

        paths = {engine: folder / f"case{engine.suffix}" for engine in ENGINES}
        for path in filter(Path.is_file, set(paths.values())):
            path.unlink()  # An engine may still have the old file mapped.
        graph.save(paths[XGraph])
        able: list[type[Engine]] = [XGraph]
        if self.onnx:
            paths[OnnxRuntime].write_bytes(self._onnx_bytes(inputs, expected))
            able += [OnnxRuntime, OpenVino]
        if self.ncnn:
            peer_files.write_ncnn(self.ncnn, len(inputs), paths[Ncnn])
            able.append(Ncnn)
        if self.tflite:
            model = peer_files.tflite_bytes(_nodes(self.tflite), inputs, expected)
            paths[LiteRt].write_bytes(model)
            able.append(LiteRt)
        if self.numpy:
            paths[NumPy].write_bytes(pickle.dumps(self.numpy))
            able.append(NumPy)
        files = {engine: paths[engine] for engine in able}
        return Workload(self.name, files, [inputs], [expected], self.tolerance, self.images)

    def _onnx_bytes(self, inputs: Arrays, expected: np.ndarray) -> bytes:
        arrange = channels_first if self.images else np.asarray
        arranged = {name: arrange(array) for name, array in inputs.items()}
        if not isinstance(self.onnx, bool):
            return peer_files.onnx_bytes(_nodes(self.onnx), arranged, arrange(expected))

        def on_planes(*planes: xg.Value) -> xg.Value:
            return self.build(*(x.moveaxis(1, -1) for x in planes)).moveaxis(-1, 1)

        return _graph(arranged, on_planes if self.images else self.build).to_bytes("onnx")


def _graph(inputs: Arrays, build: Callable[..., Any]) -> xg.Graph:
    builder = xg.Builder()
    values = [builder.input(name, array.shape, array.dtype) for name, array in inputs.items()]
    return builder.output("y", build(*values)).build()


def _nodes(nodes: Node | Sequence[Node]) -> Sequence[Node]:
    return [nodes] if isinstance(nodes, Node) else nodes


_random = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return _random.standard_normal(shape, np.float32)


def integers(limit: int, *shape: int, dtype: Any = np.int32) -> np.ndarray:
    return _random.integers(0, limit, shape, dtype)


def fully_connected(rows: int, channels: int, outputs: int) -> Case:
    weights, bias = normal(outputs, channels), normal(outputs)
    return Case(
        "fully_connected",
        [normal(1, rows, channels)],
        lambda x: x.fully_connected(weights, bias),
        Node("FULLY_CONNECTED:FullyConnected", 0, weights, bias, keepNumDims=True),
        # A constant, transposed right operand, and a constant bias along the columns.
        Node(f"Gemm 3=1 5=1 6=1 8={outputs} 9={channels} 10=4", weights, bias[None]),
    )
