"""The tensors of a TFLite model: their types, quantization and constant data."""

from __future__ import annotations

import math

import numpy as np

from xgraph.errors import Error
from xgraph.formats import flatbuffer as fb
from xgraph.formats.foreign import Refusals, array_of, entry, require, stand_in
from xgraph.formats.tflite.sparse import densified
from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import check_limits
from xgraph.ir.quant import Quant
from xgraph.value import Value

#: Stands for the scale of 0 that some converters give to a channel whose weights are all 0.
_NEGLIGIBLE = 2.0**-64


class Tensors:
    """The main subgraph's tensors, by index, and the values that they have so far."""

    def __init__(self, data: memoryview, model: fb.Table, refusals: Refusals) -> None:
        self._data, self._buffers, self._refusals = data, model.buffers, refusals
        self._tensors = entry(model.subgraphs, 0, "subgraph").tensors
        self.known: dict[int, Value] = {}
        #: The steps of all the recurrent layers so far.
        self.unrolled = 0

    def __getitem__(self, index: int) -> Value:
        if index not in self.known:
            tensor = self.table(index)
            require(not tensor.is_variable, "state that lasts between runs is not supported")
            if self._stored(tensor) or 0 in tensor.shape:
                self.known[index] = Value.new_constant(self._array(index), self.quant(index))
            else:
                require(self._refusals, f"tensor {index} has no data, and nothing writes it first")
                self.known[index] = stand_in(tensor.shape, self.dtype(index), self.quant(index))
        return self.known[index]

    def table(self, index: int) -> fb.Table:
        return entry(self._tensors, index, "tensor")

    def dtype(self, index: int) -> DType:
        name = self.table(index).type
        if str(name).lower() not in dtypes.BY_NAME:
            raise Error(f"tensors of type {name} are not supported")
        return dtypes.BY_NAME[name.lower()]

    def quant(self, index: int) -> Quant | None:
        """Only biases are quantized int32, and they are in the accumulator's units regardless."""
        parameters = self.table(index).quantization
        if parameters is None or self.dtype(index) not in dtypes.QUANTIZED - {dtypes.INT32}:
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
        *rows, width = self.table(index).shape or (0,)
        require(details.block_size > 0, f"a block cannot have {details.block_size} elements")
        shape, scales = (*rows, -(-width // details.block_size)), self._array(details.scales)
        require(
            min(shape) > 0 and scales.size == math.prod(shape),
            f"{scales.size} scales do not fit {list(shape)} blocks",
        )
        return Quant(scales.astype(np.float32).reshape(shape), block=details.block_size)

    def _array(self, index: int) -> Array:
        tensor, dtype = self.table(index), self.dtype(index)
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
        buffer = entry(self._buffers, tensor.buffer, "buffer")
        if buffer.offset > 1:
            return fb.span(self._data, buffer.offset, buffer.size, f"buffer {tensor.buffer}")
        return buffer.data
