"""Runs a graph in another library, or a function that stands for it, and checks the results."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from xgraph.cpu.cores import default_threads
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir.dtypes import Array
from xgraph.tools.probe import output_error
from xgraph.tools.sampling import timed

Rival: TypeAlias = str | Callable[..., Any]
Call: TypeAlias = Callable[[], Any]

#: How far apart two right results of a whole model may be, by the narrowest type that takes part.
_TOLERANCES = {"float16": 2e-2, "bfloat16": 1e-1, "quantized": 1e-1}
_FLOAT32_TOLERANCE = 1e-3


def _onnxruntime(model: bytes, inputs: dict[str, Array], threads: int, precision: str) -> Call:
    library = importlib.import_module("onnxruntime")
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    session = library.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return functools.partial(session.run, [port.name for port in session.get_outputs()], inputs)


def _openvino(model: bytes, inputs: dict[str, Array], threads: int, precision: str) -> Call:
    core = importlib.import_module("openvino").Core()
    config = {
        # By default it rounds to bfloat16 where it can, and quantizes beside narrow weights.
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(core.read_model(model), "CPU", config).create_infer_request()
    arrays = list(inputs.values())
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()


LIBRARIES = {"onnxruntime": _onnxruntime, "openvino": _openvino}


def _import_quietly(library: str) -> None:
    """Both libraries would report their use to their makers."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        importlib.import_module(library)
    except ImportError:
        raise Error(f"against={library!r} needs that library: pip install {library}") from None


def by_name(against: Any) -> dict[str, Rival]:
    """From one rival, a list of them, or a dict."""
    if isinstance(against, Mapping):
        rivals = {str(name): rival for name, rival in against.items()}
    else:
        rivals = {}
        for rival in against if isinstance(against, list | tuple) else [against]:
            name = rival if isinstance(rival, str) else getattr(rival, "__name__", "")
            name = name or type(rival).__name__
            rivals[f"{name} {len(rivals) + 1}" if name in rivals else name] = rival
    for rival in rivals.values():
        if not (rival in LIBRARIES if isinstance(rival, str) else callable(rival)):
            known = ", ".join(map(repr, LIBRARIES))
            raise Error(f"bench: against takes {known} or a callable, not {rival!r:.60}")
    return rivals


class Peer:
    """A `Contender`, which is timed by its calls from Python."""

    def __init__(
        self,
        name: str,
        rival: Rival,
        graph: Graph,
        inputs: Sequence[Any],
        setup: Mapping[str, Any],
    ) -> None:
        self._name, self._graph, self._precision = name, graph, setup["precision"]
        # Copies, since a function may write to its arguments.
        arrays = {port.name: np.array(x) for port, x in zip(graph.inputs, inputs, strict=False)}
        self._make: Callable[[], Call]
        if isinstance(rival, str):
            _import_quietly(rival)
            settings = setup["threads"] or default_threads(), self._precision
            self._make = functools.partial(
                LIBRARIES[rival], graph.to_bytes("onnx"), arrays, *settings
            )
        else:
            self._make = lambda: functools.partial(rival, *arrays.values())
        self._call: Call | None
        self.open()

    def open(self) -> None:
        self._call = self._attempt(self._make)

    def close(self) -> None:
        self._call = None

    def time(self, runs: int) -> float:
        def repeat(call: Any = self._call) -> None:
            for _ in range(runs):
                call()

        return timed(repeat)[1]

    def check(self, expected: Mapping[str, Any]) -> None:
        """Raises unless it computes xgraph's outputs, to within their rounding."""
        assert self._call
        ports, results = self._graph.outputs, self._attempt(self._call)
        if isinstance(results, Mapping):
            results = [results[port.name] for port in ports if port.name in results]
        elif not isinstance(results, list | tuple):
            results = [results]
        if len(results) != len(ports):
            raise Error(f"{self._name} gave {len(results)} of the graph's {len(ports)} outputs")
        types = {"quantized" if x.quant else x.dtype.name for x in self._graph.values}
        tolerance = max(_TOLERANCES.get(x, _FLOAT32_TOLERANCE) for x in {*types, self._precision})
        for port, result in zip(ports, results, strict=True):
            actual = self._attempt(functools.partial(np.asarray, result))
            wanted, about = np.asarray(expected[port.name]), f"{self._name}'s {port.name!r}"
            if actual.shape != wanted.shape or actual.dtype.kind in "OSUc":
                raise Error(
                    f"{about} is {actual.dtype}{list(actual.shape)},"
                    f" and xgraph's is {wanted.dtype}{list(wanted.shape)}"
                )
            if not (error := output_error(port.value, actual, wanted)) <= tolerance:
                raise Error(
                    f"{about} differs from xgraph's by {error:.1e}, which is over {tolerance:.0e},"
                    " so their times cannot be compared"
                )

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:
            raise Error(f"{self._name} failed with {type(error).__name__}: {error}") from error
