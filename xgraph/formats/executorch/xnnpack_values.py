"""The tensors of an XNNPACK payload: their types, quantization and constant data."""

from __future__ import annotations

import math
from collections.abc import Sized

import numpy as np

from xgraph.errors import Error
from xgraph.formats import flatbuffer as fb
from xgraph.formats.executorch import header
from xgraph.formats.foreign import array_of, entry, present, require
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.value import Value

NONE = 0xFFFFFFFF
IS_INPUT, IS_OUTPUT = 1, 2

#: Each datatype's dtype and the kind of its parameters. The packed ones (qpint8, pfp32) differ
#: from their plain forms only in XNNPACK's memory.
DATATYPES: dict[str, tuple[DType, str | None]] = {
    "fp32": (dtypes.FLOAT32, None),
    "fp16": (dtypes.FLOAT16, None),
    "bf16": (dtypes.BFLOAT16, None),
    "int32_": (dtypes.INT32, None),
    "qint8": (dtypes.INT8, "PerTensorQuant"),
    "quint8": (dtypes.UINT8, "PerTensorQuant"),
    "qint32": (dtypes.INT32, "PerTensorQuant"),
    "qcint8": (dtypes.INT8, "PerChannelQuant"),
    "qcint32": (dtypes.INT32, "PerChannelQuant"),
    "qcint4": (dtypes.INT4, "PerChannelQuant"),
    "qbint4": (dtypes.INT4, "PerChannelGroupQuant"),
    "qdint8": (dtypes.INT8, "PerTokenDynamicQuant"),
    "qpint8": (dtypes.INT8, "PerTokenDynamicQuant"),
    "pfp32": (dtypes.FLOAT32, None),
}


def flip_int4(array: Array) -> Array:
    """XNNPACK stores q + 8, which differs from two's complement in the top bit."""
    return np.asarray(array.view(np.uint8) & 15 ^ 8).view(dtypes.INT4)


def check_count(table: fb.Table, numbers: Sized) -> None:
    require(
        table.num_dims in (0, len(numbers)),
        f"num_dims is {table.num_dims}, but {len(numbers)} numbers are given",
    )


class Payload:
    """A decoded payload. Methods take the ids by which nodes name values."""

    def __init__(self, data: memoryview, named: header.NamedData) -> None:
        self._named = named
        self._section: memoryview | None = None
        if fb.identifier(data) == header.XNNPACK:
            data, self._section = header.split(data)
        if fb.identifier(data) not in (b"XN00", b"XN01"):
            raise Error(f"an XNNPACK graph is marked XN00 or XN01, not {fb.identifier(data)!r}")
        self.graph = fb.read(fb.load_schema("executorch_xnnpack"), data, strict=True)
        self._values: dict[int, tuple[fb.Table, fb.Member | None]] = {}
        for value in self.graph.xvalues:
            kind, table = present(value.xvalue_union, "a value's description")
            quantized = kind == "XNNQuantizedTensorValue"
            tensor = present(table.tensor_value if quantized else table, "a value's tensor")
            require(tensor.id_out not in self._values, f"two values have the id {tensor.id_out}")
            check_count(tensor, tensor.dims)
            require(
                not tensor.flags & ~(IS_INPUT | IS_OUTPUT),
                f"value {tensor.id_out} has the flags {tensor.flags:#x}, which are not supported",
            )
            self._values[tensor.id_out] = tensor, table.quant_params if quantized else None

    def externals(self, flag: int) -> list[fb.Table]:
        tensors = [tensor for tensor, _ in self._values.values() if tensor.flags & flag]
        return sorted(tensors, key=lambda tensor: tensor.external_id)

    def tensor(self, id: int) -> fb.Table:
        return present(self._values.get(id), f"value {id}")[0]

    def dtype(self, id: int) -> DType:
        datatype = self.tensor(id).datatype
        require(datatype in DATATYPES, f"value {id} has the unknown datatype {datatype}")
        return DATATYPES[datatype][0]

    def dynamic_axes(self, id: int) -> int:
        return int(self._parameters(id).num_nonbatch_dims)

    def quant(self, id: int) -> Quant | None:
        self.dtype(id)
        tensor = self.tensor(id)
        kind = DATATYPES[tensor.datatype][1]
        if kind is None:
            return None
        parameters = self._parameters(id)
        if kind == "PerTensorQuant":
            return Quant(parameters.scale, parameters.zero_point)
        if kind == "PerTokenDynamicQuant":
            return DYNAMIC
        if kind == "PerChannelQuant":
            channels = entry(tensor.dims, parameters.channel_dim, "channel axis")
            scales = self._scales(parameters, dtypes.FLOAT32, (channels,))
            return Quant(scales, axis=parameters.channel_dim)
        size = parameters.group_size
        require(
            len(tensor.dims) == 2 and size > 0 and parameters.channel_dim == 0,
            f"value {id}: weights quantized per block must be [out, in], in blocks along a row",
        )
        shape = tensor.dims[0], dims.ceil_divide(tensor.dims[1], size)
        return Quant(self._scales(parameters, dtypes.BFLOAT16, shape), block=size)

    def array(self, id: int) -> Array:
        tensor, dtype = self.tensor(id), self.dtype(id)
        data = self._buffer(tensor.constant_buffer_idx)
        array = array_of(data, dtype, tensor.dims)
        return flip_int4(array) if dtype == dtypes.INT4 else array

    def constant(self, id: int) -> Value:
        return Value.new_constant(self.array(id), self.quant(id))

    def _parameters(self, id: int) -> fb.Table:
        tensor, member = self._values[id]
        kind = DATATYPES[tensor.datatype][1]
        if member is None or member.kind != kind:
            raise Error(f"value {id} is {tensor.datatype}, but has no {kind} parameters")
        return member.value

    def _scales(self, parameters: fb.Table, dtype: DType, shape: tuple[int, ...]) -> Array:
        count = math.prod(shape)
        require(
            parameters.num_scales in (0, count), f"{parameters.num_scales} scales are not {count}"
        )
        if parameters.scale_buffer_idx:
            scales = array_of(self._buffer(parameters.scale_buffer_idx), dtype, shape)
            return scales.astype(np.float32)
        require(len(parameters.scale) == count, f"{len(parameters.scale)} scales are not {count}")
        return np.reshape(parameters.scale, shape)

    def _buffer(self, index: int) -> memoryview:
        if self._section is None:
            return entry(self.graph.constant_buffer, index, "constant").storage
        place = entry(self.graph.constant_data, index, "constant")
        if place.named_key:
            return self._named(place.named_key)
        return fb.span(self._section, place.offset, place.size, f"constant {index}")
