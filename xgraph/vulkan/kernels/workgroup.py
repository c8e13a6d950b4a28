"""Products by workgroup-wide matrices, which read float16 operands where they lie."""

from __future__ import annotations

from collections.abc import Sequence

from xgraph.ir.dtypes import FLOAT16, FLOAT32
from xgraph.lower.view import View
from xgraph.vulkan.kernel import Dispatch, Kernel, Target
from xgraph.vulkan.kernels.operands import Operands
from xgraph.vulkan.spirv import Lanes, Operand

#: Rows, columns, terms and threads, from the largest tile to the smallest.
_TILES = [(128, 256, 32, 256), (128, 64, 32, 128), (64, 64, 64, 128), (32, 32, 64, 128)]
#: The driver overlaps loads and products only within straight-line code, up to about this long.
_MOST_UNROLLED = 16


def addressable(target: Target, views: Sequence[View | None]) -> list[View] | None:
    """The matrices [..., rows, columns] as stored, if the tier can reach them all.

    The last is the result, which may also be float32.
    """
    matrices = [target.stored(view) for view in views if view is not None]
    if target.info.tier != "cooperative_matrix2" or len(matrices) < len(views):
        return None
    for matrix in matrices:
        dtypes = (FLOAT16, FLOAT32) if matrix is matrices[-1] else (FLOAT16,)
        *steps, row_step, step = matrix.strides
        steps = [step for size, step in zip(matrix.shape, steps, strict=False) if size > 1]
        unaligned = any(step % 8 for step in (matrix.offset, row_step, *steps))
        if (
            matrix.dtype not in dtypes
            or unaligned
            or step != 1
            or not 0 < matrix.shape[-1] <= row_step
        ):
            return None
    return matrices


def define_matrices(kernel: Kernel, matrices: Sequence[View], sizes: Sequence[int]) -> None:
    kernel.define("sizes", lambda: list(map(kernel.size, sizes)))
    kernel.define("strides", lambda: [kernel.size(matrix.strides[-2]) for matrix in matrices])

    @kernel.hook
    def addresses(batch: Operand) -> Lanes:
        offsets = [kernel.offset(matrix, [(batch, len(matrix.shape) - 2)]) for matrix in matrices]
        return [
            kernel.address(m, at, m is matrices[-1])
            for m, at in zip(matrices, offsets, strict=True)
        ]


def workgroup_product(target: Target, operands: Operands) -> Dispatch | None:
    """None if the operands do not suit, or are so small and long that the sum needs splitting."""
    if not (operands.is_plain and operands.b_in_place):
        return None
    sizes = rows, columns, terms = operands.rows, operands.columns, operands.terms
    heights = (operands.a, rows), (operands.b, terms), (operands.output, rows)
    flat = [
        v.reshape((*v.shape[: operands.batch_axes], height, v.shape[-1])) for v, height in heights
    ]
    matrices = addressable(target, flat)
    for m, n, k, threads in _TILES if matrices else ():
        tiles, rounds = operands.batch * -(-rows // m) * -(-columns // n), -(-terms // k)
        fills = 4 * tiles >= 3 * target.cores and m <= rows and n <= columns
        if fills or ((m, n, k, threads) == _TILES[-1] and rounds <= 8):
            break
    else:
        return None
    assert matrices is not None
    unroll = -(-rounds // -(-rounds // _MOST_UNROLLED))
    whole = not (rows % m or columns % n or terms % (k * unroll))
    settings = {"TILE_M": m, "TILE_N": n, "TILE_K": k, "UNROLL": unroll}
    half = matrices[-1].dtype == FLOAT16
    kernel = Kernel(
        target, "gemm_workgroup" + "_whole" * whole, threads, HALF_OUTPUT=half, **settings
    )
    define_matrices(kernel, matrices, sizes)

    @kernel.hook
    def finish(batch: Operand, row: Operand, column: Operand, total: Operand) -> Operand:
        valid = kernel.all(kernel.below(row, rows, m), kernel.below(column, columns, n))
        return operands.results(kernel, operands.place(batch, row, column, 1, valid), [total])[0]

    groups = operands.define_grid(kernel, m, n)
    return kernel.dispatch(f"gemm float16 {m}x{n} workgroup", groups, "float16")
