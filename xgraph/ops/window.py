"""Sliding windows over the height and width of NHWC images."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import Array
from xgraph.ir.node import Ints, Node
from xgraph.ops.method import DimLike, both, check_image, check_pair

#: "valid", "same" (the odd pixel goes last), "same_lower" (it goes first), one size for all sides,
#: (vertical, horizontal), or ((top, bottom), (left, right)).
Padding: TypeAlias = (
    Literal["valid", "same", "same_lower"] | int | Sequence[DimLike] | Sequence[Sequence[DimLike]]
)

_LARGEST_PADDING = (1 << 31) - 1


def extent(kernel: Dim, dilation: int) -> Dim:
    return (kernel - 1) * dilation + 1


def explicit_padding(padding: Padding, same_totals: Iterable[Dim]) -> Shape:
    """(top, bottom, left, right). `same_totals` is what "same" adds to the height and the width."""
    if isinstance(padding, str):
        if padding == "valid":
            return (0, 0, 0, 0)
        if padding not in ("same", "same_lower"):
            raise Error(f"padding must be 'valid', 'same', 'same_lower' or sizes, not {padding!r}")
        halves = [(total // 2, total - total // 2) for total in same_totals]
        return tuple(side for two in halves for side in two[:: 1 if padding == "same" else -1])
    sides = [dims.as_shape(axis) for axis in both(padding)]
    if len(sides) != 2 or not all(len(two) in (1, 2) for two in sides):
        raise Error(
            f"write padding {padding} as (vertical, horizontal) or ((top, bottom), (left, right))"
        )
    return tuple(side for two in sides for side in (two[0], two[-1]))


def same_total(size: Dim, reach: Dim, step: int) -> Dim:
    """The padding of an axis that makes ceil(size / step) windows of this extent fit."""
    total = (dims.ceil_divide(size, step) - 1) * step + reach - size
    if dims.never_negative(reach - step):
        return total
    return 0 if reach == 1 else dims.maximum(total, 0)


def window_padding(x: Node, kernel: Shape, stride: Ints, dilation: Ints, padding: Padding) -> Shape:
    check_image(x)
    return explicit_padding(
        padding, map(same_total, x.dims[1:3], map(extent, kernel, dilation), stride)
    )


def check_pixels(x: Node) -> None:
    check_image(x)
    if 0 in x.dims[1:3]:
        raise Error("the image has no pixels; only the batch and the channels may be empty")


def check_window(x: Node, kernel: Shape, stride: Ints, dilation: Ints, padding: Shape) -> None:
    check_image(x)
    if not dims.is_static(kernel):
        raise Error(f"the kernel's size must be fixed, not {kernel}")
    check_pair(kernel, "the kernel's size")  # type: ignore[arg-type]
    check_pair(stride, "stride")
    check_pair(dilation, "dilation")
    if len(padding) != 4 or any(
        dims.less(side, 0) or dims.less(_LARGEST_PADDING, side) for side in padding
    ):
        raise Error(f"padding must be four sizes that are not negative, not {padding}")


def output_size(x: Node, kernel: Shape, stride: Ints, dilation: Ints, padding: Shape) -> Shape:
    check_window(x, kernel, stride, dilation, padding)
    sizes = []
    for axis, name in enumerate(("height", "width")):
        padded = x.dims[1 + axis] + padding[2 * axis] + padding[2 * axis + 1]
        reach = extent(kernel[axis], dilation[axis])
        if dims.less(padded, reach - stride[axis] * _is_extended_by_nothing(x)):
            raise Error(
                f"the window's {name} {reach} exceeds the padded input's {padded}; add padding"
            )
        sizes.append((padded - reach) // stride[axis] + 1)
    return tuple(sizes)


def _is_extended_by_nothing(x: Node) -> bool:
    """Whether it is what a stream has kept, and an empty chunk. No window need fit in that."""
    while x.op.name != "concatenate" and len(x.inputs) == 1:
        x = x.inputs[0]
    return x.op.name == "concatenate" and any(0 in part.dims for part in x.inputs)


def taps(
    x: Array, kernel: Ints, stride: Ints, dilation: Ints, padding: Ints, fill: Any = 0
) -> Iterator[tuple[int, int, Array]]:
    """For each position in the window: its row, its column, and what it sees of `x`."""
    padded = np.pad(x, ((0, 0), padding[:2], padding[2:], (0, 0)), constant_values=fill)
    room = [padded.shape[1 + i] - (kernel[i] - 1) * dilation[i] for i in range(2)]
    for row, column in np.ndindex(*kernel):
        top, left = row * dilation[0], column * dilation[1]
        yield (
            row,
            column,
            padded[:, top : top + room[0] : stride[0], left : left + room[1] : stride[1]],
        )
