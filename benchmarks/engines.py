"""The engines that are compared, each at its best settings.

Each one imports its library on loading, so that a worker process holds one engine and no other.
"""

import itertools
import pickle
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from benchmarks.catalog import Arrays

Call = Callable[[], np.ndarray]
# What runs the model, and what then fetches its first output.
Bound = tuple[Callable[[], object], Call]

_CACHE_LINE = 64


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, as the buffers do that engines allocate themselves."""
    memory = np.empty(array.nbytes + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@dataclass(frozen=True)
class Settings:
    threads: int = 1
    precision: str = "float32"
    isa: str | None = None
    bound: bool = False
    # Whether float activations may be rounded to int8 where they meet quantized weights.
    int8_activations: bool = False
    # A folder in which the engine may keep compiled state.
    cache: Path | None = None
    # Whether the shapes of the inputs change from one call to the next.
    dynamic_shapes: bool = False
    # The value of each size that the file leaves dynamic, for an engine that takes them by name.
    fixed_sizes: tuple[tuple[str, int], ...] = ()


class Column(ABC):
    """The class is a column of the results, and an instance is a loaded model."""

    name: ClassVar[str]
    module: ClassVar[str]  # Imported before any time or memory is counted.
    isa_variable: ClassVar[str | None] = None
    in_torch_environment: ClassVar[bool] = False


class Engine(Column):
    """Runs a model from arrays to arrays."""

    suffix: ClassVar[str]  # Of its model files.
    channels_first: ClassVar[bool] = True
    has_bfloat16: ClassVar[bool] = False

    @classmethod
    def honours(cls, settings: Settings) -> bool:
        return (settings.precision == "float32" or cls.has_bfloat16) and (
            settings.isa is None or cls.isa_variable is not None
        )

    @abstractmethod
    def __init__(self, path: Path, inputs: Arrays, settings: Settings) -> None: ...

    @abstractmethod
    def called(self, inputs: Arrays) -> Call:
        """A user's whole call, from NumPy inputs to the first output."""

    def bound(self, inputs: Arrays) -> Bound:
        """The cheapest way to run again, with inputs and outputs left in place."""
        call = self.called(inputs)
        return call, call

    def all_outputs(self, inputs: Arrays) -> Sequence[np.ndarray]:
        """Runs a model that has several outputs. They may be the inputs of the next call."""
        raise NotImplementedError(self.name)


class XGraph(Engine):
    name = module = "xgraph"
    suffix = ".xg"
    channels_first = False
    has_bfloat16 = True
    isa_variable = "XGRAPH_ISA"

    def __init__(self, path: Path, inputs: Arrays, settings: Settings) -> None:
        import xgraph as xg

        graph = xg.load(path)
        self.input_names = [port.name for port in graph.inputs]
        self.has_one_output = len(graph.outputs) == 1
        self.session = xg.Session(
            graph,
            threads=settings.threads,
            precision=settings.precision,
            cache=settings.cache and settings.cache / self.name,
        )

    def called(self, inputs: Arrays) -> Call:
        call = partial(self.session, *inputs.values())
        return call if self.has_one_output else lambda: call()[0]

    def all_outputs(self, inputs: Arrays) -> Sequence[np.ndarray]:
        outputs = self.session(*inputs.values())
        return [outputs] if self.has_one_output else outputs

    def bound(self, inputs: Arrays) -> Bound:
        import xgraph as xg

        named = dict(zip(self.input_names, inputs.values(), strict=True))
        outputs = {
            name: aligned(np.zeros_like(array)) for name, array in self.session.run(named).items()
        }
        try:
            return self.session.bind(named, outputs), lambda: next(iter(outputs.values()))
        except xg.Error:  # An output whose size only a run finds cannot be bound.
            return super().bound(inputs)


class NumPy(Engine):
    """Its model is a pickled function."""

    name = module = "numpy"
    suffix = ".pickle"
    channels_first = False

    def __init__(self, path: Path, inputs: Arrays, settings: Settings) -> None:
        self.function = pickle.loads(path.read_bytes())

    def called(self, inputs: Arrays) -> Call:
        return partial(self.function, *inputs.values())


class OnnxRuntime(Engine):
    name = module = "onnxruntime"
    suffix = ".onnx"

    def __init__(self, path: Path | bytes, inputs: Arrays, settings: Settings) -> None:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads = settings.threads
        for name, size in settings.fixed_sizes:
            options.add_free_dimension_override_by_name(name, size)
        if settings.cache and (optimized := settings.cache / self.name).exists():
            path = optimized
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        elif settings.cache:
            options.optimized_model_filepath = str(optimized)
            # It maps weights that are in a file of their own, which loads ten times as fast.
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", f"{self.name}.data"
            )
        self.session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.outputs = [output.name for output in self.session.get_outputs()]

    def called(self, inputs: Arrays) -> Call:
        run, outputs = self.session.run, self.outputs
        return lambda: run(outputs, inputs)[0]

    def all_outputs(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return self.session.run(self.outputs, inputs)

    def bound(self, inputs: Arrays) -> Bound:
        from onnxruntime import OrtValue

        binding = self.session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        output = aligned(np.zeros_like(self.called(inputs)()))
        binding.bind_ortvalue_output(self.outputs[0], OrtValue.ortvalue_from_numpy(output))
        return partial(self.session.run_with_iobinding, binding), lambda: output


class OpenVino(Engine):
    name = module = "openvino"
    suffix = ".onnx"
    has_bfloat16 = True
    isa_variable = "ONEDNN_MAX_CPU_ISA"
    _core: ClassVar[Any] = None

    def __init__(self, path: Path, inputs: Arrays, settings: Settings) -> None:
        import openvino

        core = OpenVino._core = OpenVino._core or openvino.Core()
        config = {
            # The default is bfloat16 where the CPU has it.
            "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[settings.precision],
            "INFERENCE_NUM_THREADS": settings.threads,
            "PERFORMANCE_HINT": "LATENCY",
        }
        if not settings.int8_activations:
            config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
        if settings.cache:
            # Given a path, it skips reading the model when the cache has it.
            model, config["CACHE_DIR"] = path, str(settings.cache / self.name)
        elif (model := core.read_model(path)).is_dynamic() and not settings.dynamic_shapes:
            # Fixed shapes unlock its fastest kernels.
            model.reshape({name: list(array.shape) for name, array in inputs.items()})
        self.compiled = core.compile_model(model, "CPU", config)
        self.request = self.compiled.create_infer_request()

    @cached_property
    def _alternating_requests(self) -> Iterator[Any]:
        # A request overwrites its last outputs. With two, they can be fed back without a copy.
        return itertools.cycle([self.request, self.compiled.create_infer_request()])

    def called(self, inputs: Arrays) -> Call:
        return lambda: self.request.infer(inputs, share_inputs=True, share_outputs=True)[0]

    def all_outputs(self, inputs: Arrays) -> Sequence[np.ndarray]:
        request = next(self._alternating_requests)
        return request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

    def bound(self, inputs: Arrays) -> Bound:
        for name, array in inputs.items():
            self.request.get_tensor(name).data[...] = array
        run = partial(self.request.infer, share_outputs=True)
        return run, lambda: self.request.get_output_tensor(0).data


class Ncnn(Engine):
    name = module = "ncnn"
    suffix = ".ncnn"
    has_bfloat16 = True
    # For results and for scratch. They must outlive everything that was allocated from them.
    _pools: ClassVar[Any] = None

    def __init__(self, path: Path, inputs: Arrays, settings: Settings) -> None:
        import ncnn

        self.mat = ncnn.Mat
        self.net = net = ncnn.Net()
        net.opt.num_threads = settings.threads
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
        net.opt.use_bf16_packed = net.opt.use_bf16_storage = settings.precision == "bfloat16"
        if net.load_param(str(path / "model.param")) or net.load_model(str(path / "model.bin")):
            raise RuntimeError(f"ncnn cannot load {path.name}")
        # Without pools of our own, it copies each result into newly allocated memory.
        Ncnn._pools = Ncnn._pools or (ncnn.PoolAllocator(), ncnn.PoolAllocator())
        net.opt.blob_allocator, net.opt.workspace_allocator = Ncnn._pools

    def called(self, inputs: Arrays) -> Call:
        # ncnn has no 64-bit integers.
        arrays = [a.astype(np.int32) if a.dtype == np.int64 else a for a in inputs.values()]
        return lambda: self._run(self._mats(arrays)).numpy(batch_index=0)

    def bound(self, inputs: Arrays) -> Bound:
        run = partial(self._run, self._mats(list(inputs.values())))
        return run, lambda: run().numpy(batch_index=0)

    def _mats(self, arrays: list[np.ndarray]) -> list[Any]:
        # Its kernels need the alignment and padding of its own allocations.
        return [self.mat(array, batch_index=0).clone(self._pools[0]) for array in arrays]

    def _run(self, mats: list[Any]) -> Any:
        with self.net.create_extractor() as extractor:
            for index, mat in enumerate(mats):
                extractor.input(f"in{index}", mat)
            status, output = extractor.extract("out0")
        if status != 0:
            raise RuntimeError(f"ncnn failed with status {status}")
        return output


class Xnnpack(Engine):
    """XNNPACK as ExecuTorch's delegate."""

    name = "xnnpack"
    module = "executorch.runtime"
    suffix = ".pte"
    in_torch_environment = True

    def __init__(self, path: Path, inputs: Arrays, settings: Settings) -> None:
        warnings.filterwarnings("ignore", message="This API is experimental")
        import torch
        from executorch.extension.pybindings import portable_lib
        from executorch.runtime import Runtime

        torch.set_num_threads(settings.threads)
        portable_lib._unsafe_reset_threadpool(settings.threads)  # There is no public way.
        self.method = Runtime.get().load_program(path).load_method("forward")

    def called(self, inputs: Arrays) -> Call:
        import torch

        tensors = [torch.from_numpy(array) for array in inputs.values()]
        return lambda: self.method.execute(tensors)[0].numpy()


class LiteRt(Engine):
    """LiteRT, which gives XNNPACK every op that XNNPACK has."""

    name = "litert"
    module = "ai_edge_litert.interpreter"
    suffix = ".tflite"
    channels_first = False

    def __init__(self, path: Path | bytes, inputs: Arrays, settings: Settings) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self.interpreter = interpreter = Interpreter(
            **{"model_content": path} if isinstance(path, bytes) else {"model_path": str(path)},
            num_threads=settings.threads,
            experimental_default_delegate_latest_features=True,
        )
        interpreter.allocate_tensors()
        self.inputs = [tensor["index"] for tensor in interpreter.get_input_details()]
        self.output = interpreter.get_output_details()[0]["index"]

    def called(self, inputs: Arrays) -> Call:
        interpreter, output = self.interpreter, self.output
        feeds = list(zip(self.inputs, inputs.values(), strict=True))

        def call() -> np.ndarray:
            for index, array in feeds:
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            return interpreter.get_tensor(output)

        return call

    def bound(self, inputs: Arrays) -> Bound:
        self.called(inputs)()
        return self.interpreter.invoke, partial(self.interpreter.get_tensor, self.output)
