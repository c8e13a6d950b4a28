"""Builds small TFLite models, and runs them in LiteRT."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from xgraph.formats import flatbuffer as fb

SCHEMA = fb.load_schema("tflite")


class Tensor(NamedTuple):
    index: int
    shape: tuple
    dtype: np.dtype


def _packed(array):
    if array.dtype != ml_dtypes.int4:
        return array.tobytes()
    flat = np.append(array.astype(np.int8).ravel(), np.int8([0] * (array.size % 2))) & 15
    return (flat[::2] | flat[1::2] << 4).tobytes()


class Model:
    """A `quant` is (scale, zero point) or (scales, zero point, axis)."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.tensors, self.operators, self.codes, self.inputs, self.arrays = [], [], [], [], []
        self.buffers, self.others = [{}], []

    def tensor(self, shape, dtype="float32", quant=None, **fields):
        dtype = np.dtype(dtype)
        if quant:
            scales = np.ravel(quant[0]).tolist()
            fields["quantization"] = {
                "scale": scales,
                "zero_point": [quant[1]] * len(scales),
                "quantized_dimension": quant[2] if len(quant) > 2 else 0,
            }
        name = f"t{len(self.tensors)}"
        self.tensors.append({"shape": shape, "type": dtype.name.upper(), "name": name, **fields})
        return Tensor(len(self.tensors) - 1, tuple(shape), dtype)

    def random(self, shape, dtype="float32"):
        dtype = np.dtype(dtype)
        if dtype.kind in "fb":
            numbers = np.asarray(self.rng.standard_normal(shape))
            return np.asarray(numbers > 0) if dtype.kind == "b" else numbers.astype(dtype)
        ranges = {"int8": (-127, 128), "uint8": (0, 256), "int4": (-7, 8)}
        return self.rng.integers(*ranges.get(dtype.name, (-50, 50)), shape).astype(dtype)

    def input(self, data, dtype="float32", quant=None, **fields):
        """`data` is the input's array, or a shape to fill with random numbers."""
        array = data if isinstance(data, np.ndarray) else self.random(data, dtype)
        self.arrays.append(array)
        self.inputs.append(self.tensor(array.shape, array.dtype, quant, **fields))
        return self.inputs[-1]

    def constant(self, data, quant=None):
        array = np.asarray(data)
        if not isinstance(data, np.ndarray):
            array = array.astype({"f": np.float32, "i": np.int32}[array.dtype.kind])
        self.buffers.append({"data": _packed(array)})
        return self.tensor(array.shape, array.dtype, quant, buffer=len(self.buffers) - 1)

    def op(self, name, *inputs, options=None, dtype=None, quant=None, shape=(), count=1, **fields):
        """Results take the first input's type unless told otherwise. LiteRT infers shapes."""
        inputs = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
        outputs = [self.tensor(shape, dtype or inputs[0].dtype, quant) for _ in range(count)]
        number = SCHEMA.types["BuiltinOperator"].numbers[name]
        self.codes.append({"deprecated_builtin_code": min(number, 127), "builtin_code": number})
        if name == "BROADCAST_TO":  # It has no version 1.
            self.codes[-1]["version"] = 2
        self.operators.append(
            {
                "opcode_index": len(self.codes) - 1,
                "inputs": [-1 if x is None else x.index for x in inputs],
                "outputs": [x.index for x in outputs],
                "options": options and (f"{options}Options", fields),
            }
        )
        return outputs[0] if count == 1 else outputs

    def custom(self, name, numbers, *inputs, **fields):
        """A custom operator whose options are these bytes, or a struct of these int32."""
        outputs = self.op("CUSTOM", *inputs, **fields)
        self.codes[-1]["custom_code"] = name
        self.operators[-1]["custom_options"] = (
            numbers if isinstance(numbers, bytes) else np.int32(numbers).tobytes()
        )
        return outputs

    def effect(self, name, *inputs, **fields):
        """An operator without a result."""
        self.op(name, *inputs, count=0, **fields)

    def handle(self, name):
        self.op("VAR_HANDLE", options="VarHandle", shared_name=name, container="", dtype="int32")
        self.tensors[-1]["type"] = "RESOURCE"
        return Tensor(len(self.tensors) - 1, (), None)

    def end_initializer(self):
        """What has been built so far becomes the subgraph that CALL_ONCE runs."""
        self.others.append({"tensors": self.tensors, "operators": self.operators})
        self.tensors, self.operators = [], []
        self.effect("CALL_ONCE", options="CallOnce", init_subgraph_index=len(self.others))

    def subgraph(self, function, *like):
        """The index of a new subgraph, which gives `function` of inputs that are like these."""
        outer = self.tensors, self.operators
        self.tensors, self.operators = [], []
        inputs = [self.tensor(x.shape, x.dtype) for x in like]
        ports = {"inputs": inputs, "outputs": function(*inputs)}
        ports = {kind: [x.index for x in tensors] for kind, tensors in ports.items()}
        self.others.append({"tensors": self.tensors, "operators": self.operators, **ports})
        self.tensors, self.operators = outer
        return len(self.others)

    def to_bytes(self, outputs):
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        main = {"tensors": self.tensors, "operators": self.operators}
        main |= {"inputs": [x.index for x in self.inputs], "outputs": [x.index for x in outputs]}
        root = {
            "operator_codes": self.codes,
            "subgraphs": [main, *self.others],
            "buffers": self.buffers,
        }
        return fb.write(SCHEMA, {"version": 3, **root})


def litert(data, arrays, kernels=None):
    return next(litert_runs(data, [arrays], kernels))


def litert_runs(data, runs, kernels=None):
    """The outputs of each run in turn. `kernels="AUTO"` hands what it can to XNNPACK.

    Only that runs custom operators. Other models take LiteRT's own kernels.
    """
    is_custom = any(code.custom_code for code in fb.read(SCHEMA, data).operator_codes)
    kernels = kernels or ("AUTO" if is_custom else "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    module = pytest.importorskip("ai_edge_litert.interpreter")
    interpreter = module.Interpreter(
        model_content=data, experimental_op_resolver_type=module.OpResolverType[kernels]
    )
    for details, array in zip(interpreter.get_input_details(), runs[0], strict=True):
        if tuple(details["shape"]) != array.shape:
            interpreter.resize_tensor_input(details["index"], array.shape)
    interpreter.allocate_tensors()
    for arrays in runs:
        for details, array in zip(interpreter.get_input_details(), arrays, strict=True):
            interpreter.set_tensor(details["index"], array)
        interpreter.invoke()
        yield [
            # It never allocates an empty result whose shape is computed, and will not return one.
            interpreter.get_tensor(out["index"])
            if all(out["shape"])
            else np.zeros(out["shape"], out["dtype"])
            for out in interpreter.get_output_details()
        ]
