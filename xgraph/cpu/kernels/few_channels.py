"""Tasks for products with few output channels in a group; see native/cpu/kernels/few_channels.c."""

from __future__ import annotations

import math

from xgraph import _native
from xgraph.compiler.lower.primitives import Conv
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS
from xgraph.cpu import costs
from xgraph.cpu.kernels import packing, padding
from xgraph.cpu.kernels.epilogue import Epilogue
from xgraph.cpu.kernels.gemm import merges_taps, read_input
from xgraph.cpu.kernels.packing import Layout
from xgraph.cpu.primitives import Algorithm, CpuProduct
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, nbytes
from xgraph.ir import dims


def possible(target: Target, conv: Conv) -> dict[Algorithm, float]:
    """The kernels that can compute it, each with its cycles for a pixel."""
    shape, lanes = conv.weights.shape, target.isa.lanes
    if conv.integer or conv.picks or len(shape) != 4 or not dims.is_static(shape):
        return {}
    outputs, height, width, depth = conv.weights.fixed_shape
    per_group, terms = outputs // conv.groups, height * width * depth
    found: dict[Algorithm, float] = {}
    fits = min(outputs, lanes) // per_group * depth <= lanes
    has_whole_groups = 2 * per_group <= lanes and (outputs <= lanes or lanes % per_group == 0)
    if fits and has_whole_groups and terms <= costs.MOST_TERMS_IN_A_LANE and lanes >= 8:
        inputs, step = conv.groups * depth, conv.groups * depth * conv.stride[1]
        pixels = max(min(lanes // outputs, (lanes - inputs) // step + 1), 1)
        vectors = dims.ceil_divide(outputs, lanes) / pixels
        found["permuted_products"] = vectors * (terms * costs.PERMUTED_TERM + costs.PERMUTED_VECTOR)
    run = depth * (width if merges_taps(conv) else 1)
    loads = terms // run * dims.ceil_divide(run, lanes)
    has_few = conv.groups == 1 and outputs <= _native.MOST_FEW_OUTPUTS
    if has_few and loads <= costs.MOST_TERMS_IN_A_LANE:
        found["few_outputs"] = outputs * (loads * costs.FEW_OUTPUTS_LOAD + costs.FEW_OUTPUTS_SUM)
    return found


def fastest(target: Target, conv: Conv) -> Algorithm | None:
    """The faster of the two, if it beats the kernel that would be used otherwise."""
    found = possible(target, conv)
    pixels = math.prod(conv.output.shape[-3:-1])
    if not found or dims.is_below(pixels, target.isa.lanes // 2) or padding.dwarfs_image(conv):
        return None
    outputs, *rest = conv.weights.fixed_shape
    is_depthwise = outputs == conv.groups and rest[-1] == 1
    vectors = dims.ceil_divide(outputs, target.isa.lanes) if is_depthwise else conv.groups
    usual = vectors * (math.prod(rest) * costs.NARROW_TERM + costs.PERMUTED_VECTOR)
    best = min(found, key=found.__getitem__)
    return best if found[best] < usual else None


def few_channels_tasks(target: Target, conv: CpuProduct, epilogue: Epilogue) -> list[Task]:
    permutes, lanes = conv.algorithm == "permuted_products", target.isa.lanes
    layout = Layout("float32", lanes if permutes else 1, merged=merges_taps(conv) and not permutes)

    def tasks_for(packed: View) -> list[Task]:
        real = packing.real_weights(conv.weights, conv.weight_quant)
        return packing.pack(target, real, layout, packed)

    form, shapes = (layout, conv.weight_quant), [layout.shape(conv.weights.shape)]
    (weights,), packing_tasks = packing.packed_weights(
        target, conv.weights, form, shapes, tasks_for
    )
    x = read_input(target, conv, layout)
    task = Task(
        conv.algorithm,
        conv.output.shape,
        (epilogue.output, x.view, weights, conv.bias, epilogue.residual),
        RECORDS["Gemm"](
            **epilogue.fields, **x.fields, groups=conv.groups, group_bytes=x.fields["run_bytes"]
        ),
        math.prod(conv.output.shape[:-1]) * possible(target, conv)[conv.algorithm],
        lanes if permutes else 0,
        x.window,
        x.pixelwise,
        has_panels=permutes,
        weight_bytes=nbytes(weights),
        source=x.source,
    )
    return [*packing_tasks, task]
