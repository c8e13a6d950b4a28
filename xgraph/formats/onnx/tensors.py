"""ONNX's tensors as NumPy arrays. Large ones are views of the file that holds them."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from xgraph.errors import Error
from xgraph.formats.onnx.wire import IN_MODEL
from xgraph.formats.storage import read_file
from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import MAX_ELEMENTS


def stored_dtype(element_type: int) -> DType:
    """NumPy's dtype for one of ONNX's element types."""
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise Error(f"element type {element_type} is not one of ONNX's") from None


def graph_dtype(dtype: DType) -> DType:
    """The dtype, if values in a graph can have it."""
    if dtype not in dtypes.ANY:
        raise Error(f"{'string' if dtype.kind == 'O' else dtype} tensors are not supported")
    return dtype


class TensorReader:
    """Reads the tensors of the model whose bytes are `data`, and which lies at `path`, if any."""

    def __init__(self, data: memoryview, path: Path | None) -> None:
        self._path = path
        self._files = {IN_MODEL: data}

    def read(self, tensor: onnx.TensorProto) -> Array:
        try:
            return self._read(tensor)
        except (Error, ValueError, TypeError) as error:
            raise Error(f"tensor {tensor.name!r:.80}: {error}") from None

    def _read(self, tensor: onnx.TensorProto) -> Array:
        dtype, shape = stored_dtype(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0 or math.prod(shape) > MAX_ELEMENTS:
            raise Error(f"{list(shape)} is not a possible shape")
        where = {entry.key: entry.value for entry in tensor.external_data}
        if tensor.data_location != tensor.EXTERNAL and where.get("location") != IN_MODEL:
            array = numpy_helper.to_array(tensor)
        else:
            raw = self._external_bytes(where)
            if dtype in dtypes.ANY:
                # Without a length, the data runs on into whatever follows it.
                count = -1 if "length" in where else math.prod(shape)
                array = np.frombuffer(raw, dtype, count).reshape(shape)
            else:  # Some of these are packed, several to a byte.
                inline = onnx.TensorProto(
                    data_type=tensor.data_type, dims=shape, raw_data=bytes(raw)
                )
                array = numpy_helper.to_array(inline)
        return array.view(np.uint8) != 0 if dtype == dtypes.BOOL else array

    def _external_bytes(self, where: dict[str, str]) -> memoryview:
        location = where.get("location", "")
        if location not in self._files:
            self._files[location] = read_file(self._locate(location))
        data = self._files[location]
        offset = int(where.get("offset", 0))
        end = offset + int(where["length"]) if "length" in where else len(data)
        if not 0 <= offset <= end <= len(data):
            raise Error(f"bytes {offset} to {end} are not within the {len(data)} of {location!r}")
        return data[offset:end]

    def _locate(self, location: str) -> Path:
        if self._path is None:
            raise Error(f"its data is in the file {location!r}; load the model by its path")
        folder, relative = self._path.parent.resolve(), Path(location)
        if not relative.is_absolute() and ".." not in relative.parts:
            try:
                target = (folder / relative).resolve(strict=True)
            except (OSError, RuntimeError) as error:
                raise Error(
                    f"cannot find its data {location!r} beside the model: {error}"
                ) from None
            # In the Hugging Face cache, the model and its data are both links into one folder.
            if target.is_relative_to(folder) or target.parent == self._path.resolve().parent:
                if not target.is_file():
                    raise Error(f"its data {location!r} is not a file")
                return target
        raise Error(f"its data {location!r} lies outside the model's folder")
