"""`sensitivity`: which layers cost the most accuracy."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import attrs

from xgraph.errors import Error
from xgraph.formats.text.labels import in_full
from xgraph.graph import Graph
from xgraph.ir.dtypes import Array
from xgraph.runtime.session import Session
from xgraph.tools import display
from xgraph.tools.inputs import starting_state
from xgraph.tools.probe import relative_error
from xgraph.tools.quantization.calibration import Samples, checked
from xgraph.tools.quantization.quantizer import Quantizer
from xgraph.value import Value


@attrs.frozen(repr=False)
class Sensitivity:
    """Relative errors of the outputs, by norm, against the float graph."""

    #: With every layer quantized.
    total: float
    #: With that layer alone quantized, the worst first.
    layers: dict[str, float]

    def worst(self, count: int) -> list[str]:
        """Names for the `exclude` of `quantize`."""
        return list(self.layers)[:count]

    def __repr__(self) -> str:
        # Independent errors add in squares.
        power = sum(error**2 for error in self.layers.values()) or 1
        rows = [
            (in_full(name), f"{e:.2e}", f"{e**2 / power:.1%}") for name, e in self.layers.items()
        ]
        header = ("layer", ">output error", ">share")
        return display.table(header, [*rows, ("all", f"{self.total:.2e}", "")])


def sensitivity(
    graph: Graph,
    scheme: str,
    samples: Samples,
    *,
    exclude: Iterable[str] = (),
    progress: bool = True,
) -> Sensitivity:
    """Quantizes one layer at a time, and measures the outputs' error over the samples.

    It holds the samples, calibrates on them, and runs them all once for each layer.
    `exclude` is as for `quantize`.
    """
    quantizer = Quantizer(graph, scheme, exclude)
    held = list(checked(samples, "sensitivity: the samples"))
    if not held:
        raise Error("sensitivity: there are no samples; an iterator can be used only once")
    statistics = quantizer.calibrate(held, progress)

    def outputs_of(variant: Graph) -> list[Array]:
        with Session(variant) as session:
            runs = (session.run(sample, state=starting_state(variant)) for sample in held)
            return [array for results in runs for array in results.values()]

    expected = outputs_of(graph)

    def error(layers: Collection[Value]) -> float:
        errors = map(relative_error, outputs_of(quantizer.apply(layers, statistics)), expected)
        return math.hypot(*errors) / math.sqrt(len(expected))

    errors: dict[str, float] = {}
    for layer, name in display.tracked(quantizer.layers.items(), "Trying each layer", progress):
        errors[name] = error({layer})
    ranked = dict(sorted(errors.items(), key=lambda item: -item[1]))
    return Sensitivity(error(quantizer.layers), ranked)
