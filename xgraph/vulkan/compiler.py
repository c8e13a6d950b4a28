"""Takes a graph through lowering, selection and encoding, and puts its constants on the device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from xgraph.compiler.lower.lower import lower
from xgraph.compiler.lower.narrow_weights import BY_EXPERTS
from xgraph.compiler.lower.primitives import Primitive
from xgraph.compiler.lower.view import View
from xgraph.compiler.program import Signature
from xgraph.graph import Graph
from xgraph.ir.in_place import DONATED
from xgraph.runtime.backend import Compiled, Options, Step
from xgraph.runtime.weights import Weights
from xgraph.vulkan import costs
from xgraph.vulkan.constants import Constants
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.encode import Timing, encode
from xgraph.vulkan.fragments import has_fragments
from xgraph.vulkan.kernels.transfer import transfer_shader
from xgraph.vulkan.kernels.weights import Packing
from xgraph.vulkan.passes.copies import forward_copies
from xgraph.vulkan.passes.excites import fuse_excites
from xgraph.vulkan.passes.experts import RowsByExpert
from xgraph.vulkan.passes.followers import attach_followers
from xgraph.vulkan.passes.inputs import round_inputs
from xgraph.vulkan.passes.levels import sort_into_levels
from xgraph.vulkan.passes.matvecs import fuse_matvecs
from xgraph.vulkan.passes.narrowing import narrow_temporaries
from xgraph.vulkan.passes.select import select_dispatches
from xgraph.vulkan.runtime.pipelines import Pipelines
from xgraph.vulkan.steps import describe
from xgraph.vulkan.texture import Texture


def compile_graph(
    graph: Graph, signature: Signature, options: Options, weights: Weights, pipelines: Pipelines
) -> Compiled:
    info, constants = pipelines.device.info, Constants(pipelines, weights)
    target = _target(graph, options, info)
    target.has_fragments = functools.partial(has_fragments, pipelines.device)
    steps = _select(graph, options, target, constants.packed)
    timings = {
        dispatch: Timing(step, costs.nanoseconds(info, dispatch, primitive))
        for step, (primitive, dispatches) in enumerate(steps)
        for dispatch in dispatches
    }
    transfers = [transfer_shader(info, x) for x in (None, *target.rounded_inputs.values())]
    with pipelines.compiling([*transfers, *(d.shader for d in (*timings, *constants.dispatches))]):
        constants.upload(buffer for dispatch in timings for buffer in dispatch.buffers)
    constants.pack()

    images = {dispatch.image for dispatch in timings}
    textures = {x: Texture(pipelines.device, x.shape, x.dtype) for x in images if x}
    places: dict[Any, Any] = {**constants.places, **textures}

    levels = sort_into_levels(timings)
    code, used = encode(signature, levels, timings, places, pipelines, target.rounded_inputs)
    return Compiled(code, used, lambda: [describe(target, *step) for step in steps])


def plan_graph(graph: Graph, options: Options, info: DeviceInfo) -> list[Step]:
    """For a device that need not be there."""
    target = _target(graph, options, info)
    steps = _select(graph, options, target, functools.cache(_unfilled))
    return [describe(target, *step) for step in steps]


def _unfilled(packing: Packing) -> View:
    return packing.new_view("constant")


def _target(graph: Graph, options: Options, info: DeviceInfo) -> Target:
    decodes = any(node.op is DONATED for node in graph.nodes)
    return Target(info, options.precision == "float16", decodes=decodes)


def _select(
    graph: Graph, options: Options, target: Target, pack: Callable[[Packing], View]
) -> list[tuple[Primitive, list[Dispatch]]]:
    expansions = {BY_EXPERTS: RowsByExpert(target)} if options.optimize else {}
    primitives = lower(graph, options.optimize, rounds_blocks=True, expansions=expansions)
    if options.optimize:
        primitives = fuse_matvecs(fuse_excites(forward_copies(primitives)), target)
    primitives, target.stand_ins = narrow_temporaries(primitives, target.half)
    primitives = round_inputs(primitives, target)
    if options.optimize:
        primitives = attach_followers(primitives, target)
    selected = select_dispatches(target, primitives, pack)
    return list(zip(primitives, selected, strict=True))
