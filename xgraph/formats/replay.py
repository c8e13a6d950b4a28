"""Rebuilds values from what a file says, through the checks that the builder makes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from xgraph.errors import Error
from xgraph.formats.upgrade import upgraded_attributes
from xgraph.ir import dims
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import DType
from xgraph.ir.naming import Tag, View, checked_name
from xgraph.ir.node import Node, check_limits
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.names import viewed
from xgraph.value import Value


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape
    quant: Quant | None = None

    @classmethod
    def checked(cls, dtype: DType, shape: Shape) -> TensorType:
        """A type whose rank and size are within the limits, before anything is allocated."""
        check_limits(shape)
        return cls(dtype, shape)

    def fixed_quant(self) -> Quant | None:
        """The parameters of an input or a constant."""
        if self.quant is DYNAMIC:
            raise Error("only the result of quantize_dynamic has dynamic quantization")
        return self.quant


def scales_shape(shape: Shape, axis: int | None, block: int | None) -> Shape:
    """The shape of a tensor's scales and zero points."""
    if block is not None:
        if block < 1 or not shape:
            raise Error(f"rank {len(shape)} cannot be quantized in blocks of {block}")
        return (*shape[:-1], dims.ceil_divide(shape[-1], block))
    if axis is not None and not -len(shape) <= axis < len(shape):
        raise Error(f"quantization axis {axis} is out of range for rank {len(shape)}")
    return () if axis is None else (shape[axis],)


def apply(
    op: str, operands: tuple[Value, ...], attributes: Mapping[str, Any], stated: TensorType | None
) -> Value:
    """An op's result, which must be of the type that the file states."""
    quant = None if stated is None or stated.quant is DYNAMIC else stated.quant
    value = Value.apply_untrusted(op, operands, upgraded_attributes(op, attributes), quant)
    return checked(op, value, stated)


def checked(op: str, value: Value, stated: TensorType | None) -> Value:
    if stated is not None and (
        value.dtype != stated.dtype
        or (value.quant is None) != (stated.quant is None)
        or (value.quant is DYNAMIC) != (stated.quant is DYNAMIC)
        or (value.dims != stated.shape and _contradict(value.dims, stated.shape))
    ):
        claim = Node(value.op, (), {}, stated.shape, stated.dtype, stated.quant, None, None)
        raise Error(f"{op} gives {value.signature!r}, but the file says {claim.signature!r}")
    return value


def name(value: Value, text: str, view: View, is_replaceable: bool) -> None:
    try:
        viewed(value, view)
        value.tag(Tag(checked_name(text), view, is_replaceable))
    except Error as error:
        raise Error(f"the name {text!r:.60}: {error}") from None


def _contradict(a: Shape, b: Shape) -> bool:
    # Arithmetic on dynamic sizes has several forms, and files must outlive the one in use.
    return len(a) != len(b) or any(map(dims.differ, a, b))
