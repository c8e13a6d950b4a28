"""ONNX's standard back-end interface: `prepare(model, device).run(inputs)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from xgraph.builder import Builder
from xgraph.errors import Error
from xgraph.formats.onnx.importer import UnsupportedModel, convert, required_inputs
from xgraph.formats.onnx.tensors import TensorReader, stored_dtype
from xgraph.graph import Graph
from xgraph.ir.dtypes import Array
from xgraph.runtime.session import Session


class PreparedModel(base.BackendRep):
    """A model that is ready to run.

    An ONNX model may take a shape or a list of axes as an input, which a graph cannot. Such
    inputs become constants, and the model is compiled again whenever they change.
    """

    def __init__(self, model: onnx.ModelProto, device: str, **options: Any) -> None:
        self._model = onnx.ModelProto()
        self._model.CopyFrom(model)
        self._options = {"device": device.lower(), **options}
        self._inputs = {x.name: x for x in required_inputs(self._model.graph)}
        #: The inputs that became constants, and the session for them.
        self._compiled: tuple[dict[str, Array], Session] | None = None
        try:
            self._compiled = {}, Session(self._convert({}), **self._options)
        except UnsupportedModel as error:
            if not error.structural_inputs:
                raise

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Array, ...]:
        """Takes a list or a dict of arrays. The outputs can be indexed by position or by name."""
        if kwargs:
            raise Error(f"run() takes no option {min(kwargs)!r}; pass options to prepare()")
        arrays = self._named(inputs)
        compiled = self._compiled
        if compiled is None or not all(_same(old, arrays[k]) for k, old in compiled[0].items()):
            compiled = self._compiled = self._compile(arrays)
        fixed, session = compiled
        return _Outputs(session.run({k: array for k, array in arrays.items() if k not in fixed}))

    def _named(self, inputs: Any) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(given) != len(self._inputs):
                raise Error(f"the model takes {len(self._inputs)} inputs, not {len(given)}")
            inputs = dict(zip(self._inputs, given, strict=True))
        if inputs.keys() != self._inputs.keys():
            raise Error(f"the model takes the inputs {list(self._inputs)}, not {list(inputs)}")
        return {
            name: onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
            for name, x in inputs.items()
        }

    def _compile(self, arrays: Mapping[str, Array]) -> tuple[dict[str, Array], Session]:
        fixed: dict[str, Array] = {}
        while True:
            try:
                return fixed, Session(self._convert(fixed), **self._options)
            except UnsupportedModel as error:
                if error.structural_inputs <= fixed.keys():
                    raise
                for name in error.structural_inputs:
                    fixed[name] = np.array(arrays[name])
                    dtype = stored_dtype(self._inputs[name].type.tensor_type.elem_type)
                    if fixed[name].dtype != dtype:
                        raise Error(f"input {name!r} must be an array of {dtype}") from None

    def _convert(self, fixed: Mapping[str, Array]) -> Graph:
        return convert(self._model, TensorReader(memoryview(b""), None), fixed, {})


class _Outputs(tuple[Array, ...]):
    _by_name: Mapping[str, Array]

    def __new__(cls, by_name: Mapping[str, Array]) -> _Outputs:
        outputs = super().__new__(cls, by_name.values())
        outputs._by_name = by_name
        return outputs

    def __getitem__(self, key: Any) -> Any:
        return self._by_name[key] if isinstance(key, str) else super().__getitem__(key)


def _same(old: Array, new: Any) -> bool:
    new = np.asarray(new)
    return (old.dtype, old.shape, old.tobytes()) == (new.dtype, new.shape, new.tobytes())


class Backend(base.Backend):
    """Devices are those of `xg.Session`, in either case. Other options are passed on to it."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        # ONNX's test runner hands every back end the tolerances of its cases.
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}
        return PreparedModel(model, device, **options)

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except Error:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Array, ...]:
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise Error(f"the node takes {len(names)} inputs, not {len(inputs)}")
            inputs = dict(zip(names, map(np.asarray, inputs), strict=True))
        helper = onnx.helper
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for k, x in inputs.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(graph, opset_imports=[opset])
        # Inference gives the outputs their types.
        return cls.prepare(onnx.shape_inference.infer_shapes(model), device, **kwargs).run(inputs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        builder = Builder()
        try:
            Session(builder.output("y", -builder.input("x", (1,))).build(), device=device.lower())
        except Error:
            return False
        return True


prepare = Backend.prepare
is_compatible = Backend.is_compatible
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
