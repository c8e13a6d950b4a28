"""Chooses the kernel of a convolution or a matrix product."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import attrs
import numpy as np

from xgraph.compiler.choices import choose
from xgraph.compiler.guards import typical
from xgraph.compiler.lower.primitives import Conv, Product
from xgraph.compiler.lower.view import View
from xgraph.ir.dims import Symbolic
from xgraph.ir.dtypes import FLOAT16, FLOAT32, FLOATS
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels import tile_costs
from xgraph.vulkan.kernels.direct import direct, sliding
from xgraph.vulkan.kernels.fold import fold
from xgraph.vulkan.kernels.gemm import Gemm, RegisterGemm
from xgraph.vulkan.kernels.items import each_item
from xgraph.vulkan.kernels.operands import Operands
from xgraph.vulkan.kernels.tile_costs import Form, Problem
from xgraph.vulkan.kernels.tiling import RegisterTiling, Tiling
from xgraph.vulkan.kernels.weights import Packing
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Operand

#: Up to this many rows, staging B in shared memory costs more than it saves.
_FEW_ROWS = 4
#: A group with fewer outputs would leave most of a tile empty.
_FEW_COLUMNS = 8
#: The tuner times `direct` for up to this many rows, and splits within this factor of the model's.
_MOST_DIRECT_ROWS, _SPLITS_APART = 64, 4
_MANY_ROWS, _MANY_COLUMNS, _MANY_PRODUCTS = 1024, 1024, 1 << 32
_PLAIN, _SPLIT = Form(Tiling, "float32"), Form(RegisterTiling, "split")
#: A shorter sum is more exact in float32. The gain must also outweigh the cost model's error.
_FEWEST_SPLIT_TERMS, _MOST_SPLIT_TIME = 96, 0.88
_MANY_PIXEL_PRODUCTS = 1 << 27
#: So many of the weights are looked at to judge them all.
_SAMPLES = 256
_DOTS = "plain", "matrix"


def product(
    target: Target, primitive: Product, pack: Callable[[Packing], View]
) -> Iterator[Dispatch]:
    if isinstance(primitive, Conv) and _lacks_channels(primitive):
        padding, primitive = _with_four_channels(target, primitive)
        yield padding
    groups = primitive.groups if isinstance(primitive, Conv) else 1
    narrow = groups > 1 and typical(primitive.output.shape[-1]) < _FEW_COLUMNS * groups
    operands = Operands(target, primitive, pack, merge_groups=narrow)
    slides = sliding(target, operands) if narrow else None
    possible = ["sliding"] if slides else ["gemm"] if operands.terms and not narrow else []
    possible.append("direct")
    usual = "direct" if not narrow and typical(operands.rows) <= _FEW_ROWS else possible[0]

    def is_close(algorithm: str) -> bool:
        return algorithm != "direct" or narrow or typical(operands.rows) <= _MOST_DIRECT_ROWS

    algorithm = choose("algorithm", primitive.nodes, usual, lambda: possible, str, is_close)
    if slides and algorithm == "sliding":
        yield slides
        return
    if algorithm == "direct":
        yield from fold(target, direct(operands))
        return
    batch, rows, columns, terms = map(
        typical, (operands.batch, operands.rows, operands.columns, operands.terms)
    )
    large = batch * rows * columns * terms >= _MANY_PRODUCTS
    rows_vary = isinstance(operands.rows, Symbolic)
    plain = Problem(target.info, target.cores, _PLAIN, batch, rows, columns, terms, rows_vary)
    problem = plain._replace(form=_form(target, operands, plain, large))
    hooks = RegisterGemm if problem.form.template is RegisterTiling else Gemm
    aligns = large and columns >= _MANY_COLUMNS
    yield from hooks(target, operands, _choose_tile(primitive, problem), aligns).dispatches()


def _lacks_channels(conv: Conv) -> bool:
    """Whether a large convolution would read its image number by number, as of three colours."""
    quant = conv.weight_quant
    takes_zeros = quant is None or not (quant.block or quant.zero_point.any())
    is_plain = conv.weights.is_constant and takes_zeros and conv.groups == 1
    return is_plain and conv.x.shape[3] == 3 and typical(conv.flops) >= _MANY_PIXEL_PRODUCTS


def _with_four_channels(target: Target, conv: Conv) -> tuple[Dispatch, Conv]:
    """A dispatch that adds a channel of zeros to the image, and the convolution of that."""
    dtype = target.stored(conv.x).dtype
    narrow = FLOAT16 if target.half and dtype in FLOATS else dtype
    x = View.temporary(narrow, (*conv.x.shape[:3], 4))

    def compute(kernel: Kernel, pixel: Operand) -> None:
        place = Place([(pixel, 3), (0, 1)], 4)
        kernel.write(x, place, kernel.read(conv.x, place))

    weights = np.pad(conv.weights.array(), [(0, 0)] * 3 + [(0, 1)])
    padded = attrs.evolve(conv, x=x, weights=View.constant(weights))
    return each_item(target, "pad", x.size // 4, compute), padded


def _form(target: Target, operands: Operands, plain: Problem, large: bool) -> Form:
    info, primitive = target.info, operands.product
    # A few rows read weights in the plain layout, and a decoder's are too large for two copies.
    is_shared = target.decodes and isinstance(operands.rows, Symbolic)
    # A software device takes seconds to compile gemm_registers.glsl, and gains nothing by it.
    is_gpu = info.kind != "cpu"

    def takes_matrix_units(usual: bool, is_possible: Callable[[], bool]) -> bool:
        dot = choose(
            "dot",
            primitive.nodes,
            _DOTS[usual],
            lambda: _DOTS[: 1 + is_possible()],
            worth_timing=lambda _: is_gpu,
        )
        return dot == "matrix"

    if operands.integer:
        is_possible = operands.has_centered_b and target.has_fragments("int8")
        usual = is_possible and is_gpu and not is_shared
        on_units = takes_matrix_units(usual, lambda: is_possible)
        return Form(RegisterTiling if on_units else Tiling, "int8")
    halves = target.stored(operands.a).dtype == operands.packing.source.dtype == FLOAT16
    if info.tier == "plain" or not (target.half or halves):
        gains = info.splits_float32 and not is_shared and _gains_by_splitting(plain)
        usual = gains and _splits(target, operands)
        if takes_matrix_units(usual, lambda: _splits(target, operands)):
            return _SPLIT
        return _PLAIN
    if info.rounds_float16 and operands.has_plain_nibbles:
        return Form(Tiling, "int4")
    # Interleaved is the fastest layout, but a B that changes must be packed anew in every run.
    # That pays sooner if its rows are not aligned.
    repaid = large and typical(operands.rows) >= _MANY_ROWS * (1 if operands.columns % 8 else 2)
    suits = is_gpu and operands.depth == 1 and (repaid or not operands.b_in_place)
    suits &= not is_shared or primitive.weights.dtype == FLOAT32
    return Form(RegisterTiling if suits and target.has_fragments("float16") else Tiling, "float16")


def _gains_by_splitting(plain: Problem) -> bool:
    split = plain._replace(form=_SPLIT)
    return tile_costs.least_time(split) < _MOST_SPLIT_TIME * tile_costs.least_time(plain)


def _splits(target: Target, operands: Operands) -> bool:
    """Whether a float32 product may be three of float16.

    That is always accurate, but the kernel would redo most sums of zeros or of whole numbers.
    """
    weights = operands.product.weights
    if not weights.is_constant or weights.dtype != FLOAT32 or operands.terms < _FEWEST_SPLIT_TERMS:
        return False
    sample = weights.array().flat[:: int(weights.size) // _SAMPLES | 1]
    is_fractions = np.mean(sample != np.rint(sample)) > 0.5
    return bool(is_fractions) and target.has_fragments("float16")


def _choose_tile(primitive: Product, problem: Problem) -> Tiling:
    def every() -> list[Tiling]:
        return tile_costs.ranked(problem, every=True)

    def splits() -> list[Tiling]:
        return [other for other in every() if other.name == tile.name]

    def is_close(other: Tiling) -> bool:
        return tile.splits <= other.splits * _SPLITS_APART <= tile.splits * _SPLITS_APART**2

    tile = choose("tile", primitive.nodes, tile_costs.choose(problem), every, lambda x: x.name)
    return choose("splits", primitive.nodes, tile, splits, lambda x: str(x.splits), is_close)
