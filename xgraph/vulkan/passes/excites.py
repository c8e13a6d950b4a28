"""Finds squeeze-and-excite blocks, whose four small steps then take two dispatches."""

from __future__ import annotations

from collections.abc import Sequence

from xgraph.compiler.lower.primitives import Conv, Map, Primitive, Product, Reduce
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32, FLOATS
from xgraph.vulkan.kernels.excite import MOST_HIDDEN, Excite
from xgraph.vulkan.passes.dataflow import Dataflow, is_whole_temporary


def fuse_excites(steps: Sequence[Primitive]) -> list[Primitive]:
    flow = Dataflow(steps)
    for mean in steps:
        if not isinstance(mean, Reduce) or (mean.kind, mean.x.dtype) != ("sum", FLOAT32):
            continue
        chain: list[Primitive] = [mean]
        while len(chain) < 4 and (reader := _only_reader(flow, chain[-1])):
            chain.append(reader)
        match chain:
            case [_, Product() as first, Product() as second, Map() as gating]:
                if (fused := _fused(mean, first, second, gating)) and flow.can_merge(chain):
                    flow.merge(chain, fused)
    return flow.steps()


def _only_reader(flow: Dataflow, step: Primitive) -> Primitive | None:
    readers = flow.readers[step.output.buffer]
    return readers[0] if len(readers) == 1 and flow.maker(step.output) is step else None


def _is_plain_layer(layer: Product, before: Primitive) -> bool:
    """Whether it multiplies each row of that result by one constant matrix."""
    x, weights, columns = layer.x, layer.weights, layer.output.shape[-1]
    if isinstance(layer, Conv) and (layer.padding != (0, 0) or layer.groups > 1):
        return False
    matrix = weights if isinstance(layer, Conv) else weights.without_repeats(len(weights.shape) - 2)
    return (
        (x.buffer, x.shape[-1]) == (before.output.buffer, before.output.shape[-1])
        and is_whole_temporary(x)
        and x.shape[:-1] == layer.output.shape[:-1]
        and matrix.is_constant
        and matrix.size == x.shape[-1] * columns
        and weights.dtype in FLOATS
        and layer.output.dtype == FLOAT32
        and not (layer.picks or layer.epilogue.operands)
    )


def _fused(mean: Reduce, first: Product, second: Product, gating: Map) -> Excite | None:
    shape = images, _, channels = mean.x.shape
    if not (_is_plain_layer(first, mean) and _is_plain_layer(second, first)):
        return None
    if second.output.shape[-1] != channels or not dims.is_below(
        first.output.shape[-1], MOST_HIDDEN + 1
    ):
        return None
    if gating.output.size != mean.x.size or not mean.x.size:
        return None
    views = [view.reshape(shape) for view in (gating.output, *gating.formula.operands)]
    if None in views:
        return None
    output, *operands = filter(None, views)
    gates = [view for view in operands if view.buffer is second.output.buffer]
    spread = second.output.restrided((images, shape[1], channels), (channels, 0, 1))
    if len(set(gates)) != 1 or not gates[0].same_elements(spread):
        return None
    formula = gating.formula._replace(operands=tuple(operands))
    nodes = tuple(node for step in (mean, first, second, gating) for node in step.nodes)
    return Excite(output, mean.x, mean.divisor, (first, second), formula, gates[0], nodes=nodes)
