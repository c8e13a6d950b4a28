"""`custom_op`: defines an op, whose nodes the rest of the package treats like any others."""

from __future__ import annotations

import functools
import keyword
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import attrs
import numpy as np

from xgraph import _native
from xgraph.custom.functions import FunctionAddress, address_of
from xgraph.custom.spirv import UserShader, read_shader
from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import CUSTOM_PREFIX, INPUT, OPS, Node, Op, Typed, check_limits, op_error
from xgraph.numpy_api.tracing import accepts_traced
from xgraph.ops.method import Operand, integer, real
from xgraph.value import Value

if TYPE_CHECKING:
    import numpy.typing as npt

#: A user's function of an op's operands and attributes.
Rule: TypeAlias = Callable[..., Any]
Attributes: TypeAlias = Mapping[str, Any]

#: The attribute that says which of an op's outputs a node is.
OUTPUT = "output"
_RESERVED = OUTPUT, "cls", "op", "quant", "self"
_NAME = re.compile(r"[A-Za-z]\w{0,47}", re.ASCII)


class Launch(NamedTuple):
    """What a kernel is called with."""

    outputs: list[Typed]
    items: Dim
    integers: Shape
    floats: tuple[float, ...]
    flops: Dim


@attrs.frozen(eq=False, repr=False)
class CustomOp:
    """An op from `custom_op`. Call it on values."""

    name: str
    attributes: Mapping[str, str]
    #: One for all the operands, or one for each.
    dtypes: DType | tuple[DType, ...]
    cpu: FunctionAddress | None
    vulkan: UserShader | None
    _rules: Mapping[str, Rule]

    def __repr__(self) -> str:
        return f"<custom op {self.name}>"

    @accepts_traced
    def __call__(self, *operands: Operand, **attributes: Any) -> Any:
        """A value, or a tuple of them if the shape rule gives a list."""
        try:
            if attributes.keys() != self.attributes.keys():
                raise Error(f"it takes attributes {list(self.attributes)}, not {list(attributes)}")
            settings = {x: _setting(x, kind, attributes[x]) for x, kind in self.attributes.items()}
            values = list(map(Value.lift, operands, self._operand_dtypes(len(operands))))
            outputs, is_list = self._outputs(values, settings)
        except Error as error:
            raise op_error(self.name, error, operands) from None
        if definition(op := OPS[self.name]) is not self:
            raise Error(f"{self.name} has been replaced; call its new definition")
        results = [Value.apply(op, *values, **settings, output=i) for i in range(len(outputs))]
        return tuple(results) if is_list else results[0]

    def launch(self, operands: Sequence[Node], attributes: Attributes) -> Launch:
        settings = {name: attributes[name] for name in self.attributes}
        outputs, _ = self._outputs(operands, settings)

        def sizes(rule: str, default: Any) -> Shape:
            is_given = rule in self._rules
            return dims.as_shape(self._ask(rule, operands, settings) if is_given else default)

        elements = sum(x.element_count for x in operands) + sum(dims.product(x) for x, _ in outputs)
        items, flops = sizes("items", outputs[0][0]), sizes("flops", elements)
        if any(dims.less(count, 0) for count in (*items, *flops)):
            raise Error("items= and flops= must not be negative")
        floats = tuple(x for x in settings.values() if type(x) is float)
        integers = *sizes("sizes", ()), *(int(x) for x in settings.values() if type(x) is not float)
        if any(type(x) is int and abs(x) >> 63 for x in (*items, *flops, *integers)):
            raise Error("an integer does not fit 64 bits")
        if self.vulkan:
            if (image := self.vulkan.image_dtype) not in (None, operands[0].dtype.name):
                raise Error(f"the shader's image holds {image}, not {operands[0].dtype}")
            buffers = len(operands) - bool(image) + len(outputs)
            kinds = ["address"] * (buffers + 1) + ["int"] * (1 + len(integers))
            self.vulkan.check_pushed(kinds + ["float"] * len(floats))
        return Launch(outputs, dims.product(items), integers, floats, dims.product(flops))

    def _rule(self, *operands: Node, output: int, **attributes: Any) -> Typed:
        outputs = self.launch(operands, attributes).outputs
        if not 0 <= output < len(outputs):
            raise Error(f"it has no output {output}")
        return outputs[output]

    def _reference(self, *arrays: Array, output: int, **attributes: Any) -> Array:
        constants = [Value.new_constant(array) for array in arrays]
        outputs, is_list = self._outputs(constants, attributes)
        given = self._call("reference", [x.data for x in constants], attributes)
        if is_list and not (isinstance(given, list | tuple) and len(given) == len(outputs)):
            raise Error(f"the shape rule gives {len(outputs)} outputs, but the reference does not")
        result, (shape, dtype) = (
            dtypes.as_array(given[output] if is_list else given),
            outputs[output],
        )
        if result.shape != shape or _kind(result.dtype) != _kind(dtype):
            raise Error(
                f"the shape rule gives {dtype}{list(shape)},"
                f" but the reference gives {result.dtype}{list(result.shape)}"
            )
        return result.astype(dtype)

    def _operand_dtypes(self, count: int) -> tuple[DType, ...]:
        wanted = self.dtypes if isinstance(self.dtypes, tuple) else (self.dtypes,) * count
        if not count or count != len(wanted):
            raise Error(f"it cannot take {count} operands")
        return wanted

    def _outputs(self, operands: Sequence[Node], settings: Attributes) -> tuple[list[Typed], bool]:
        """Also whether the shape rule gave them as a list."""
        for operand, dtype in zip(operands, self._operand_dtypes(len(operands)), strict=True):
            if operand.dtype != dtype or operand.quant:
                raise Error(f"dtypes= says that its kernels take {dtype}, not {operand.signature}")
        given = self._ask("shape", operands, settings)
        outputs = list(map(_typed, given if isinstance(given, list) else [given]))
        if not outputs or len(operands) + len(outputs) > _native.MAX_OPERANDS:
            raise Error(f"it needs an output, and at most {_native.MAX_OPERANDS} tensors in all")
        if unknown := dims.names_in(*(x for shape, _ in outputs for x in shape)) - dims.names_in(
            *(x for operand in operands for x in operand.dims)
        ):
            raise Error(f"the shape rule gives the size {min(unknown)!r}, which no operand has")
        return outputs, isinstance(given, list)

    def _ask(self, rule: str, operands: Sequence[Node], settings: Attributes) -> Any:
        """A rule sees stand-ins, since it must give the same answer wherever operands come from."""
        inputs = [Value(INPUT, (), {}, x.dims, x.dtype, None, None, self) for x in operands]
        return self._call(rule, inputs, settings)

    def _call(self, rule: str, operands: Sequence[Any], settings: Attributes) -> Any:
        try:
            return self._rules[rule](*operands, **settings)
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise Error(f"{rule}= raised {type(error).__name__}: {error}") from error


@attrs.frozen(eq=False, slots=False, repr=False)
class _Registered(Op):
    custom: CustomOp = attrs.field(kw_only=True)

    @functools.cached_property
    def attributes(self) -> dict[str, str]:
        return {**self.custom.attributes, OUTPUT: "int"}


def custom_op(
    name: str,
    *,
    shape: Rule,
    reference: Rule,
    cpu: Any = None,
    vulkan: bytes | None = None,
    attributes: Mapping[str, type] | None = None,
    dtypes: npt.DTypeLike | Sequence[npt.DTypeLike] = np.float32,
    items: Rule | None = None,
    sizes: Rule | None = None,
    flops: Rule | None = None,
    replace: bool = False,
) -> CustomOp:
    """Registers an op with a C function for the CPU, a SPIR-V shader for Vulkan, or both.

    `shape`, `items`, `sizes` and `flops` take the operands as values, and `reference` takes them
    as arrays. All take the attributes by keyword. docs/custom-ops.md has the kernels' side.
    """
    try:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise Error("a name is a letter, then up to 47 letters, digits and underscores")
        if CUSTOM_PREFIX + name in OPS and not replace:
            raise Error("this name is taken; choose another, or pass replace=True")
        optional = {"items": items, "sizes": sizes, "flops": flops}
        rules = {"shape": shape, "reference": reference}
        rules |= {key: rule for key, rule in optional.items() if rule is not None}
        for key, rule in rules.items():
            if not callable(rule):
                raise Error(f"{key}= must be a function of the operands, not {rule!r:.60}")
        custom = CustomOp(
            CUSTOM_PREFIX + name,
            _attribute_kinds({} if attributes is None else attributes),
            _as_dtypes(dtypes),
            None if cpu is None else address_of(cpu),
            None if vulkan is None else read_shader(vulkan),
            rules,
        )
    except Error as error:
        raise Error(f"custom_op({name!r:.60}): {error}") from None
    _Registered(custom.name, custom._rule, custom._reference, "stores", custom=custom)
    return custom


def definition(op: Op) -> CustomOp | None:
    return op.custom if isinstance(op, _Registered) else None


def ops_for(device: Literal["cpu", "vulkan"], nodes: Iterable[Node]) -> tuple[CustomOp, ...]:
    """The custom ops among the nodes, in order. Each must have a kernel for the device."""
    found = tuple(dict.fromkeys(filter(None, (definition(node.op) for node in nodes))))
    for custom in found:
        if getattr(custom, device) is None:
            raise Error(
                f"{custom.name} has no kernel for this device; give {device}= to xg.custom_op,"
                ' or use device="reference"'
            )
    return found


def _attribute_kinds(attributes: Any) -> dict[str, str]:
    if not isinstance(attributes, Mapping):
        raise Error("attributes= must map each name to int, float or bool")
    for name, kind in attributes.items():
        if not _NAME.fullmatch(str(name)) or keyword.iskeyword(name) or name in _RESERVED:
            raise Error(f"an attribute cannot be called {name!r:.60}")
        if kind not in (int, float, bool):
            raise Error(f"attribute {name} must be int, float or bool, not {kind!r:.60}")
    return {name: kind.__name__ for name, kind in attributes.items()}


def _setting(name: str, kind: str, given: Any) -> Any:
    if kind != "bool":
        return (real if kind == "float" else integer)(given, name)
    if not isinstance(given, bool | np.bool_):
        raise Error(f"{name} must be True or False, not {given!r:.60}")
    return bool(given)


def _as_dtypes(given: Any) -> DType | tuple[DType, ...]:
    return tuple(map(_as_dtype, given)) if isinstance(given, list | tuple) else _as_dtype(given)


def _as_dtype(given: Any) -> DType:
    if (dtype := dtypes.as_dtype(given)) == dtypes.INT4:
        raise Error("int4 is for constant weights only")
    return dtype


def _typed(output: Any) -> Typed:
    if isinstance(output, Value):
        return output.dims, output.dtype
    if not (isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], list | tuple)):
        raise Error(
            "the shape rule must give a value, a pair (shape, dtype), or a list of those,"
            f" not {output!r:.60}"
        )
    check_limits(shape := dims.as_shape(output[0]))
    return shape, _as_dtype(output[1])


def _kind(dtype: DType) -> str:
    """A reference may compute in a wider type of the same kind."""
    return "f" if dtype in dtypes.FLOATS else dtype.kind.replace("u", "i")
