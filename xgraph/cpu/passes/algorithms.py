"""Chooses each product's algorithm, and the dtype that it multiplies in."""

from __future__ import annotations

import math

import attrs

from xgraph.compiler.choices import choose
from xgraph.compiler.guards import rounded
from xgraph.compiler.lower.formula import copy_of
from xgraph.compiler.lower.primitives import Conv, Map, MatMul, Primitive
from xgraph.compiler.lower.view import View
from xgraph.cpu import costs
from xgraph.cpu.kernels import (
    blocks,
    crossed,
    depthwise,
    few_channels,
    inner_products,
    padding,
    small_products,
    winograd,
)
from xgraph.cpu.kernels.packing import split
from xgraph.cpu.primitives import Algorithm, CpuProduct
from xgraph.cpu.target import Target
from xgraph.cpu.task import as_rows
from xgraph.ir.dtypes import FLOAT32


def choose_algorithms(target: Target, primitives: list[Primitive]) -> list[Primitive]:
    """Every `Conv` and `MatMul` becomes a `CpuProduct`."""
    chosen: list[Primitive] = []
    for primitive in primitives:
        if isinstance(primitive, MatMul):
            chosen.append(with_algorithm(target, as_conv(inner_products.vector_first(primitive))))
        elif isinstance(primitive, Conv):
            copies, conv = _without_multiplier(target, primitive)
            chosen += [*copies, with_algorithm(target, conv)]
        else:
            chosen.append(primitive)
    return chosen


def with_algorithm(target: Target, conv: Conv) -> CpuProduct:
    fastest = _fastest(target, conv)
    algorithm = choose(
        "algorithm",
        conv.nodes,
        fastest,
        lambda: _possible(target, conv),
        # The others would waste most lanes, or hold narrow weights as float32.
        worth_timing=lambda _: fastest not in ("depthwise", "blocks"),
    )
    rounds = algorithm == "gemm" and _rounds_to_bfloat16(target, conv)
    arithmetic = "int8" if conv.integer else "bfloat16" if rounds else "float32"
    fields = {field.name: getattr(conv, field.name) for field in attrs.fields(Conv)}
    return CpuProduct(**fields, algorithm=algorithm, arithmetic=arithmetic)


def _fastest(target: Target, conv: Conv) -> Algorithm:
    if not conv.has_terms:
        return "gemm"
    is_tiny = padding.is_batch_of_tiny_images(conv)
    if winograd.suits(target, conv) and not is_tiny:
        return "winograd"
    if blocks.suits(target, conv):
        return "blocks"
    if not (is_tiny or inner_products.suits(conv)) and (
        narrow := few_channels.fastest(target, conv)
    ):
        return narrow
    if depthwise.suits(conv):
        return "depthwise"
    if small_products.suits(conv):
        return "small_products"
    if not is_tiny and crossed.suits(target, conv):
        return "crossed"
    return "inner_products" if inner_products.suits(conv) else "gemm"


def _possible(target: Target, conv: Conv) -> list[Algorithm]:
    if not conv.has_terms or blocks.is_required(conv):
        return []
    takes: dict[Algorithm, bool] = {
        "gemm": True,
        "winograd": winograd.takes(target, conv),
        "crossed": crossed.takes(target, conv),
        "blocks": blocks.takes(conv),
        "depthwise": depthwise.suits(conv),
        "small_products": small_products.takes(conv),
        "inner_products": inner_products.suits(conv),
    }
    takes |= dict.fromkeys(few_channels.possible(target, conv), True)
    return [algorithm for algorithm, is_possible in takes.items() if is_possible]


def _rounds_to_bfloat16(target: Target, conv: Conv) -> bool:
    shape = conv.weights.shape
    if not (target.bfloat16 and conv.weights.is_constant and conv.has_terms):
        return False
    return shape[-1] % 2 == 0 or (
        conv.groups == 1 and math.prod(shape[-3:]) >= costs.FEWEST_PADDED_TERMS
    )


def as_conv(product: MatMul) -> Conv:
    """A matrix product, as a 1x1 convolution of an image that is one pixel wide.

    Short matrices that share their weights are the rows of one image instead.
    """
    weights = product.weights.without_repeats(len(product.weights.shape) - 2)
    integer = product.integer
    batch = weights.shape[:-2] if any(weights.strides[:-2]) else ()
    shape = *batch, weights.shape[-2], 1, 1, weights.shape[-1]
    strides = *weights.strides[: len(batch)], weights.strides[-2], 0, 0, weights.strides[-1]
    is_plain = weights.is_constant and weights.dtype == FLOAT32 and not (batch or product.picks)
    is_stack = is_plain and len(product.output.shape) > 2
    is_short = is_stack and rounded(product.output.shape[-2]) < costs.FEWEST_ROWS_ALONE
    as_image = (lambda view: view) if is_short else as_rows
    if integer is not None and integer.row_parameters is not None:
        integer = attrs.evolve(integer, row_parameters=as_rows(integer.row_parameters))
    return Conv(
        as_image(product.output),
        as_image(product.x),
        weights.restrided(shape, strides),
        product.weight_quant,
        product.bias,
        integer,
        product.epilogue.with_views(as_image),
        stride=(1, 1),
        dilation=(1, 1),
        padding=(0, 0),
        groups=1,
        pads_end=False,
        picks=product.picks and as_rows(product.picks),
        nodes=product.nodes,
    )


def _without_multiplier(target: Target, conv: Conv) -> tuple[list[Map], Conv]:
    """If each input channel has a few outputs of its own, repeats it to make a depthwise layer."""
    if conv.groups == 1 or not conv.has_terms:
        return [], conv
    outputs = int(conv.weights.shape[-4])
    multiplier = outputs // conv.groups
    if not 1 < multiplier <= min(target.isa.lanes // 2, costs.MOST_DEPTHWISE_REPEATS):
        return [], conv
    repeated = View.temporary(conv.x.dtype, (*conv.x.shape[:-1], outputs))
    plain = attrs.evolve(conv, x=repeated, groups=outputs)
    if not depthwise.suits(plain):
        return [], conv
    copies = split(repeated, -1, conv.groups, multiplier)
    source = conv.x.restrided(copies.shape, (*conv.x.strides, 0))
    return [Map(copies, copy_of(source), nodes=conv.nodes)], plain
