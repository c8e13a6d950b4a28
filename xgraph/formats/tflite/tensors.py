"""The tensors of a TFLite model: their types, quantization and constant data."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from xgraph.errors import Error
from xgraph.formats import flatbuffer as fb
from xgraph.formats.float64 import Float64Values
from xgraph.formats.foreign import Refusals, array_of, entry, require, stand_in
from xgraph.formats.source_names import SourceNames
from xgraph.formats.tflite.sparse import densified
from xgraph.formats.variables import Variables
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import Ints, check_limits
from xgraph.ir.origin import Origin
from xgraph.ir.quant import Quant
from xgraph.value import Value

#: Stands for the scale of 0 that some converters give to a channel whose weights are all 0.
_NEGLIGIBLE = 2.0**-64


class Tensors:
    """A subgraph's tensors, by index, and the values that they have so far."""

    def __init__(
        self,
        data: memoryview,
        model: fb.Table,
        subgraph: fb.Table,
        refusals: Refusals,
        variables: Variables | None,
        ports: Mapping[int, str] | None = None,
    ) -> None:
        """With `variables`, the tensors that are marked as variables become states. Only the main
        subgraph has `ports`, and keeps its tensors' names.
        """
        self._ports, self.names = ports, SourceNames((ports or {}).values())
        self._data, self._buffers, self._refusals = data, model.buffers, refusals
        self._tensors = subgraph.tensors
        self.variables = variables
        self.known: dict[int, Value] = {}
        self.float64 = Float64Values()

    def __getitem__(self, index: int) -> Value:
        if index not in self.known:
            tensor = self.table(index)
            if tensor.is_variable:
                return self.variable(index, tensor.shape)
            if not self._stored(tensor) and 0 not in tensor.shape:
                require(self._refusals, f"tensor {index} has no data, and nothing writes it first")
                self.known[index] = stand_in(tensor.shape, self.dtype(index), self.quant(index))
            elif self.is_float64(index):
                self.known[index] = self.float64.constant(self._array(index, np.dtype(np.float64)))
            else:
                array = self._array(index, self.dtype(index))
                self.known[index] = Value.new_constant(array, self.quant(index))
                self.name(index)
        return self.known[index]

    def name(self, index: int, reads: Ints = ()) -> None:
        if self._ports is not None and index in self.known:
            text = self._ports.get(index, self.table(index).name)
            is_free = index in self._ports or text not in self._ports.values()
            self.names.define(index, self.known[index], reads, text if is_free else "")

    def origin(self, operator: fb.Table, kind: str, place: str) -> Origin:
        """An operator has no name, so it goes by that of its first output."""
        written = (self.table(index).name for index in operator.outputs[:1] if index >= 0)
        return Origin("", next(written, None) or place, kind)

    def variable(self, index: int, shape: Shape) -> Value:
        """A variable tensor's value so far. The state of a quantized one holds its real numbers,
        so that it starts at the zero point. So does the value of an LSTM's int16 cell.
        """
        if index not in self.known:
            if self.variables is None:
                raise Error(
                    "it reads state that lasts between runs;"
                    " pass state=True to xgraph.formats.tflite.load"
                )
            tensor = self.table(index)
            require(tensor.is_variable, f"tensor {index} must be a variable")
            require(tensor.type != "UINT8", "a variable of type UINT8 is not supported")
            dtype = dtypes.FLOAT32 if self.parameters(index) else self.port_dtype(index)
            zeros = Value.new_constant(np.zeros((), dtype)).broadcast_to(shape)
            state = self.variables.declare(index, tensor.name or f"state{index}", zeros)
            quant = self.parameters(index) if tensor.type == "INT8" else None
            self.known[index] = state if quant is None else state.quantize(quant)
        return self.known[index]

    def update_variables(self) -> None:
        for index, value in self.known.items():
            if self.variables is not None and index in self.variables:
                self.variables.update(index, value.dequantize() if value.quant else value)

    def table(self, index: int) -> fb.Table:
        return entry(self._tensors, index, "tensor")

    def is_float64(self, index: int) -> bool:
        return bool(self.table(index).type == "FLOAT64")

    def dtype(self, index: int) -> DType:
        return dtypes.FLOAT32 if self.is_float64(index) else self.port_dtype(index)

    def port_dtype(self, index: int) -> DType:
        """The dtype of an input or an output, which cannot be float64."""
        name = self.table(index).type
        if str(name).lower() not in dtypes.BY_NAME:
            raise Error(f"tensors of type {name} are not supported")
        return dtypes.BY_NAME[name.lower()]

    def integers(self, index: int) -> Array:
        """The stored numbers of a constant, which may be int16."""
        is_short = self.table(index).type == "INT16"
        return self._array(index, np.dtype(np.int16) if is_short else self.dtype(index))

    def custom_options(self, operator: fb.Table) -> memoryview:
        offset, size = operator.large_custom_options_offset, operator.large_custom_options_size
        if offset > 1:
            return fb.span(self._data, offset, size, "an operator's options")
        return operator.custom_options

    def quant(self, index: int) -> Quant | None:
        """Only biases are quantized int32, and they are in the accumulator's units regardless."""
        is_quantized = self.dtype(index) in dtypes.QUANTIZED - {dtypes.INT32}
        return self.parameters(index) if is_quantized else None

    def parameters(self, index: int) -> Quant | None:
        """A tensor's scales and zero points, whatever its type."""
        parameters = self.table(index).quantization
        if parameters is None:
            return None
        if parameters.details is not None:
            return self._block_quant(index, *parameters.details)
        if not any(parameters.scale):
            return None
        axis = parameters.quantized_dimension if len(parameters.scale) > 1 else None
        scales = [scale or _NEGLIGIBLE for scale in parameters.scale]
        return Quant(scales, parameters.zero_point or 0, axis)

    def _block_quant(self, index: int, kind: str | int, details: fb.Table) -> Quant:
        require(kind == "BlockwiseQuantization", f"the quantization {kind} is not supported")
        require(details.zero_points < 0, "blocks with zero points are not supported")
        shape = self.table(index).shape or (0,)
        check_limits(shape)
        block = details.block_shape or (*[1] * (len(shape) - 1), details.block_size)
        require(
            len(block) == len(shape) and min(block) > 0,
            f"the shape {list(shape)} cannot have blocks of {list(block)}",
        )
        counts = list(map(dims.ceil_divide, shape, block))
        dtype = self.dtype(details.scales)
        require(dtype in dtypes.FLOATS, f"scales must be floats, not {dtype}")
        scales = self._array(details.scales, dtype).astype(np.float32)
        require(
            min(counts) > 0 and scales.size == math.prod(counts),
            f"{scales.size} scales do not fit {counts} blocks",
        )
        require(math.prod(shape) <= 2 * len(self._data), "a tensor in blocks must be a constant")
        # Our blocks lie within a row, so the rows of a taller one each get its scale.
        rows = (np.arange(size) // step for size, step in zip(shape[:-1], block, strict=False))
        scales = scales.reshape(counts)[np.ix_(*rows)]
        return Quant(np.where(scales == 0, np.float32(_NEGLIGIBLE), scales), block=block[-1])

    def _array(self, index: int, dtype: DType) -> Array:
        tensor = self.table(index)
        if tensor.sparsity is not None:
            return densified(tensor, dtype, self._stored(tensor))
        if dtype != dtypes.INT4:
            return array_of(self._stored(tensor), dtype, tensor.shape)
        # Pairs of int4 numbers run on from one row to the next.
        check_limits(tensor.shape)
        return array_of(self._stored(tensor), dtype, [math.prod(tensor.shape)]).reshape(
            tensor.shape
        )

    def _stored(self, tensor: fb.Table) -> memoryview:
        require(not tensor.external_buffer, "weights in another file are not supported")
        buffer = entry(self._buffers, tensor.buffer, "buffer")
        if buffer.offset > 1:
            return fb.span(self._data, buffer.offset, buffer.size, f"buffer {tensor.buffer}")
        return buffer.data
