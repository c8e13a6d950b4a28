"""Core ops and the nodes that apply them. A node has one result, so it is also that value."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal, Self, TypeAlias

import attrs
import numpy as np

from xgraph.errors import Error, OpError
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Shape, Symbolic
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.naming import Tag
from xgraph.ir.origin import INHERITED, NOWHERE, Origin, current
from xgraph.ir.packed_int4 import PackedInt4
from xgraph.ir.quant import DYNAMIC, Quant, checked

MAX_RANK = 8
MAX_ELEMENTS = 1 << 40
MAX_VALUES = 1 << 24

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Typed: TypeAlias = tuple[Shape, DType]

#: How an op treats quantized operands.
#:   real     works on the real values; a float result needs `quant=`
#:   keeps    likewise, but without `quant=` the result takes the first operand's parameters
#:   moves    rearranges the stored bytes
#:   stores   works on the stored elements, of operands that share their parameters
#:   sums     sums products of the stored integers; without `quant=` the result is float
#:   converts reads or sets the parameters itself
Quantized: TypeAlias = Literal["real", "keeps", "moves", "stores", "sums", "converts"]

OPS: dict[str, Op] = {}
#: It starts the name of each op that a user defines, and of no other.
CUSTOM_PREFIX = "custom_"
#: The owner of an opaque node that depends on no input. It goes with any builder.
ANY_BUILDER = object()
#: Each gets every node that is made; see `recording`.
_recordings: dict[int, set[Node]] = {}


@attrs.frozen(eq=False, slots=False, repr=False)
class Op:
    """A core op: what files store and back ends implement.

    `rule` takes the operand nodes, then the attributes by keyword. It checks them all and returns
    the result's shape and dtype. `reference` takes arrays and the same attributes.
    """

    name: str
    rule: Callable[..., Typed]
    reference: Callable[..., Any]
    quantized: Quantized = "real"
    elementwise: bool = False
    #: Whether its operands alone do not decide its result, so that it is never folded or merged.
    is_opaque: bool = False

    def __attrs_post_init__(self) -> None:
        OPS[self.name] = self

    @cached_property
    def is_product(self) -> bool:
        """Whether it is a convolution or a matrix product."""
        return self.quantized == "sums"

    @cached_property
    def only_moves_data(self) -> bool:
        """Whether each element of its result is an element of its first operand."""
        return self.quantized == "moves"

    @cached_property
    def attributes(self) -> dict[str, str]:
        """Each attribute's kind: int, float, bool, str, Ints, Floats or Shape."""
        parameters = inspect.signature(self.rule).parameters.values()
        return {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def arity(self) -> tuple[int, float]:
        """The fewest and the most operands."""
        parameters = inspect.signature(self.rule).parameters.values()
        operands = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        return sum(p.default is p.empty for p in operands), math.inf if variadic else len(operands)

    def __repr__(self) -> str:
        return self.name


def _leaf(name: str) -> Op:
    def refuse() -> Typed:
        raise Error("this is not an op that can be applied")

    return Op(name, refuse, refuse)


INPUT = _leaf("input")
CONSTANT = _leaf("constant")
del OPS["input"], OPS["constant"]

_NO_ATTRS: Mapping[str, Any] = MappingProxyType({})
_ATTRIBUTE_TYPES: dict[str, tuple[type, ...]] = {
    "int": (int,),
    "float": (float,),
    "bool": (bool,),
    "str": (str,),
    "Ints": (int,),
    "Floats": (float,),
    "Shape": (int, Symbolic),
}


@attrs.frozen(eq=False, repr=False, weakref_slot=False)
class Node:
    """An input, a constant or the result of an op. Nodes hash by identity."""

    op: Op
    inputs: tuple[Node, ...]
    attrs: Mapping[str, Any]
    dims: Shape
    dtype: DType
    quant: Quant | None
    #: A constant's read-only array, in any memory layout.
    data: Array | None
    #: Identifies the builder whose inputs this node depends on.
    owner: object
    origin: Origin = NOWHERE
    #: Its names so far. A graph has its own record of them, so more may be added.
    tags: tuple[Tag, ...] = ()

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def element_count(self) -> Dim:
        return dims.product(self.dims)

    @property
    def real_dtype(self) -> DType:
        """The dtype of the numbers that the value stands for."""
        return self.dtype if self.quant is None else dtypes.FLOAT32

    @property
    def signature(self) -> str:
        return f"{'q' * bool(self.quant)}{self.dtype}[{', '.join(map(str, self.dims))}]"

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.signature}>"

    def tag(self, *tags: Tag) -> None:
        object.__setattr__(self, "tags", self.tags + tags)

    @classmethod
    def new_input(cls, shape: Shape, dtype: DType, quant: Quant | None, owner: object) -> Self:
        check_limits(shape)
        if dtype == dtypes.INT4:
            raise Error("int4 is for constant weights only")
        if any(isinstance(dim, Symbolic) and dims.name_of(dim) is None for dim in shape):
            raise Error(f"each dynamic size must be a plain name, not arithmetic as in {shape}")
        if quant is not None:
            quant = checked(quant).fitted(shape, dtype)
        return cls(INPUT, (), _NO_ATTRS, shape, dtype, quant, None, owner)

    @classmethod
    def new_constant(cls, array: Array, quant: Quant | None = None) -> Self:
        """A constant that adopts `array` without a copy: nothing may write to it afterwards."""
        if not isinstance(array, PackedInt4):
            array = np.asarray(array).view()
            array.setflags(write=False)
        shape, dtype = array.shape, array.dtype
        if dtype not in dtypes.ANY and (dtype != dtypes.INT4 or quant is None):
            raise Error(
                f"a constant cannot be {dtype}" + " without quant=" * (dtype == dtypes.INT4)
            )
        if len(shape) > MAX_RANK or not 0 < array.size <= MAX_ELEMENTS:
            check_limits(shape)
        if quant is not None:
            quant = checked(quant).fitted(shape, dtype)
        return cls(CONSTANT, (), _NO_ATTRS, shape, dtype, quant, array, None)

    @classmethod
    def apply(cls, op: Op, *inputs: Self, quant: Quant | None = None, **attributes: Any) -> Self:
        """The result of a core op. Attributes must already be of the kinds that the op declares."""
        owner, quantized = None, quant is not None
        try:
            for operand in inputs:
                if operand.owner is not None:
                    if owner is None or owner is ANY_BUILDER:
                        owner = operand.owner
                    elif operand.owner is not owner and operand.owner is not ANY_BUILDER:
                        raise Error("the operands come from different builders")
                if operand.quant is not None:
                    quantized = True
            shape, dtype = op.rule(*inputs, **attributes)
            if not inputs or shape is not inputs[0].dims:
                check_limits(shape)
            if (quantized and not op.is_opaque) or op.quantized == "converts":
                dtype, quant = _result_quant(op, inputs, shape, dtype, quant)
            elif quant is not None:
                raise Error("its result cannot be quantized")
        except Error as error:
            raise op_error(op.name, error, inputs) from None
        frozen = MappingProxyType(attributes) if attributes else _NO_ATTRS
        if owner is None and op.is_opaque:
            owner = ANY_BUILDER
        node: Any = _Draft()
        node.op, node.inputs, node.attrs = op, inputs, frozen
        node.dims, node.dtype, node.quant = shape, dtype, quant
        node.data, node.owner, node.origin = None, owner, current(owner)
        node.tags, node.__class__ = (), cls
        for made in tuple(_recordings.values()) if _recordings else ():
            made.add(node)
        return node

    @classmethod
    def apply_untrusted(
        cls, name: str, inputs: tuple[Self, ...], attributes: Mapping[str, Any], quant: Quant | None
    ) -> Self:
        """`apply` for what a file holds: checks the name, operand count and attribute kinds."""
        op = OPS.get(name)
        if op is None:
            raise unknown_op(name)
        if not op.arity[0] <= len(inputs) <= op.arity[1]:
            raise Error(f"{name} cannot take {len(inputs)} operands")
        if attributes.keys() != op.attributes.keys():
            raise Error(f"{name} takes attributes {list(op.attributes)}, not {list(attributes)}")
        for key, kind in op.attributes.items():
            items = attributes[key] if kind[0].isupper() else (attributes[key],)
            if type(items) is not tuple or any(
                type(i) not in _ATTRIBUTE_TYPES[kind] for i in items
            ):
                raise Error(f"{name}: attribute {key} must be {kind}, not {attributes[key]!r:.60}")
        return cls.apply(op, *inputs, quant=quant, **attributes)

    def with_inputs(self, *inputs: Self, **changes: Any) -> Self:
        """The same op on other operands, with any attributes changed."""
        token = INHERITED.set(self.origin)
        try:
            return self.apply(self.op, *inputs, quant=self.quant, **{**self.attrs, **changes})
        finally:
            INHERITED.reset(token)


class _Draft(Node):
    """A node that can still be written to. Filling in a frozen one takes several times as long."""

    __slots__ = ()
    __init__, __setattr__, __delattr__ = object.__init__, object.__setattr__, object.__delattr__


@contextlib.contextmanager
def recording() -> Iterator[set[Node]]:
    """Collects the nodes that ops make meanwhile."""
    made: set[Node] = set()
    _recordings[id(made)] = made
    try:
        yield made
    finally:
        del _recordings[id(made)]


def resized(attributes: Mapping[str, Any], size_of: Callable[[Dim], Dim]) -> Mapping[str, Any]:
    """The attributes, with another size for each dynamic one."""
    return attributes and {
        name: item if type(item) is not tuple or dims.is_static(item) else tuple(map(size_of, item))
        for name, item in attributes.items()
    }


def op_error(name: str, error: Error, operands: Any) -> OpError:
    """`error`, attributed to the op called `name`."""
    signatures = [
        operand.signature if isinstance(operand, Node) else f"{operand.dtype}{list(operand.shape)}"
        for operand in operands
        if isinstance(operand, Node | np.ndarray)
    ]
    cause = error.cause if isinstance(error, OpError) else str(error)
    return OpError(name, cause, ", ".join(signatures))


def check_count(count: int, what: str) -> None:
    if count > MAX_VALUES:
        raise Error(f"{count:,} {what} are above the limit of {MAX_VALUES:,}")


def check_limits(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise Error(f"rank {len(shape)} is above the limit of {MAX_RANK}")
    count = 1
    for dim in shape:
        if isinstance(dim, int):
            if dim < 0:
                raise Error(
                    f"shape {shape} has a negative size: either an input is too small, or a dynamic"
                    " size needs a name such as 'batch'"
                )
            count *= dim or 1
    if count > MAX_ELEMENTS:
        raise Error(f"shape {shape} is above the limit of 2^40 elements")


def _result_quant(
    op: Op, inputs: tuple[Node, ...], shape: Shape, dtype: DType, quant: Quant | None
) -> tuple[DType, Quant | None]:
    if quant is not None and op.name != "quantize_dynamic":
        checked(quant)
    for position, operand in enumerate(inputs):
        if operand.quant is DYNAMIC and (not op.is_product or position):
            raise Error(
                "only the input of a convolution or matrix product may be quantize_dynamic()"
            )
    if op.name == "quantize_dynamic":
        return dtype, DYNAMIC
    if op.quantized == "converts":
        if (quant is None) == (op.name == "quantize"):
            raise Error(
                "quantization parameters are " + ("missing" if quant is None else "of no use")
            )
        if quant and quant.block and not np.all(quant.scale > 0):
            raise Error("only the blocks of a constant may have scales that are not positive")
        return dtype, quant and quant.fitted(shape, dtype)

    first = next((operand for operand in inputs if operand.quant), None)
    if first is None:
        raise Error("quant= needs a quantized operand; call quantize() on the result instead")
    if quant is None:
        if op.quantized in ("keeps", "moves", "stores"):
            quant = first.quant
        elif op.is_product or dtype not in dtypes.FLOATS:
            return dtype, None
    if quant is None:
        raise Error("pass the result's parameters as quant=, or dequantize() the operands")
    if op.quantized in ("moves", "stores") and quant != first.quant:
        raise Error("this op cannot change quantization parameters")
    stored = dtypes.QUANTIZED - {dtypes.INT4, dtypes.INT32}
    if not quant.per_tensor or first.dtype not in stored or dtype not in dtypes.FLOATS:
        raise Error("a quantized result is int8 or uint8 with one scale; dequantize() the operands")
    return first.dtype, quant.fitted(shape, first.dtype)


def unknown_op(name: str, suggestions: Sequence[str] = ()) -> Error:
    if name.startswith(CUSTOM_PREFIX):
        own = f"{name.removeprefix(CUSTOM_PREFIX)!r:.60}"
        return Error(f"the custom op {own} is not registered; define it with xg.custom_op")
    hints = "".join(f"; did you mean {x!r}?" for x in suggestions)
    return Error(f"unknown op {name!r:.60}{hints}")
