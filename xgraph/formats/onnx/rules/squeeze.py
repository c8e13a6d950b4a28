"""Squeezes whose rank would depend on a dynamic size. Such a size is taken not to be 1."""

from __future__ import annotations

from collections.abc import Iterable

from xgraph.compiler.rewrite.sizes import sizes_in
from xgraph.formats.binding import Labelled
from xgraph.formats.foreign import require
from xgraph.formats.onnx.operands import Body
from xgraph.formats.onnx.table import rule
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ir.node import Ints
from xgraph.value import Value

#: A size that is far from 1.
_USUAL = 1009


def _unless_one(x: Value, numbers: Iterable[Dim]) -> Value:
    """x, in a slice that fails any run in which one of these numbers is 1."""
    zero = sum(dims.not_one(number) - number for number in numbers)
    return x.slice([zero, *[0] * (x.ndim - 1)], x.dims) if zero != 0 else x


@rule("Squeeze")
def squeeze(x: Labelled, axes: Ints | None = None) -> Value:
    if axes is not None:
        return x.squeeze(axes)
    dynamic = [size for size in x.dims if not isinstance(size, int)]
    # `importer.convert` then tries again, and takes a slice such as x[-1:] not to be empty.
    is_open = any(dims.is_below(size, 2) for size in dynamic)
    require(not is_open, "without axes, the rank depends on whether a dynamic size is 0 or 1")
    return _unless_one(x.reshape([size for size in x.dims if size != 1]), dynamic)


def squeezing_branch(
    condition: Value, then_branch: Body, else_branch: Body, squeezes: bool
) -> Value | None:
    """The result, if this is the `If` that PyTorch writes to squeeze an axis only if it is 1.

    With `squeezes` the size is taken to be 1, and the squeeze itself fails any other run.
    """
    truths = sizes_in(condition)
    if truths is None or truths.size != 1 or isinstance(truth := truths.item(), int):
        return None
    if dims.evaluate(truth, dict.fromkeys(dims.names_in(truth), _USUAL)):
        return None
    match then_branch([]), else_branch([]):
        case [Value() as squeezed], [Value() as whole] if squeezed.ndim < whole.ndim:
            return squeezed if squeezes else _unless_one(whole, [truth])
    return None
