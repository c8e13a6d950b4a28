"""The engines that are compared on a GPU. Each call goes from host arrays to a host array."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from benchmarks.catalog import Arrays
from benchmarks.engines import Call, Engine, Ncnn, OnnxRuntime, Settings, XGraph


def open_device() -> float:
    """Returns the seconds that it took xgraph."""
    from xgraph import vulkan

    start = time.perf_counter()
    vulkan.memory_usage()
    return time.perf_counter() - start


class _OnGpu(Engine):
    @classmethod
    def honours(cls, settings: Settings) -> bool:
        return True


class XGraphVulkan(_OnGpu, XGraph):
    module = "xgraph.vulkan.backend"
    suffix = ".onnx"
    # The ranges of dynamic sizes to compile ahead for.
    sizes: ClassVar[Mapping[str, tuple[int, int]] | None] = None

    def __init__(self, path: Path, inputs: Arrays, settings: Settings) -> None:
        import xgraph as xg

        graph = xg.load(path)
        if settings.fixed_sizes:
            graph = graph.specialize(**dict(settings.fixed_sizes))
        self.has_one_output = len(graph.outputs) == 1
        cache = settings.cache and settings.cache / self.name
        self.session = xg.Session(
            graph, device="vulkan", precision=settings.precision, cache=cache, sizes=self.sizes
        )


class XGraphInt8(XGraphVulkan):
    name = "xgraph-int8"

    @classmethod
    def honours(cls, settings: Settings) -> bool:
        return False  # So it is no peer of xgraph's.


class NcnnVulkan(_OnGpu, Ncnn):
    def __init__(self, path: Path, inputs: Arrays, settings: Settings) -> None:
        import ncnn

        if not ncnn.get_gpu_count():
            raise RuntimeError("ncnn finds no GPU")
        self.mat = ncnn.Mat
        self.net = net = ncnn.Net()
        half, options = settings.precision == "float16", net.opt
        options.use_vulkan_compute, options.num_threads = True, settings.threads
        options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = half
        options.use_bf16_packed = options.use_bf16_storage = False
        if net.load_param(str(path / "model.param")) or net.load_model(str(path / "model.bin")):
            raise RuntimeError(f"ncnn cannot load {path.name}")
        Ncnn._pools = Ncnn._pools or (ncnn.PoolAllocator(), ncnn.PoolAllocator())


class WebGpu(_OnGpu, OnnxRuntime):
    """ONNX Runtime's WebGPU provider, which runs on Vulkan. The model stays float32."""

    name, module = "webgpu", "onnxruntime_ep_webgpu"
    _registered = False

    def __init__(self, path: Path, inputs: Arrays, settings: Settings) -> None:
        import onnxruntime as ort
        import onnxruntime_ep_webgpu as webgpu

        if not WebGpu._registered:
            ort.register_execution_provider_library("webgpu", webgpu.get_library_path())
            WebGpu._registered = True
        devices = [d for d in ort.get_ep_devices() if d.ep_name == webgpu.get_ep_name()]
        options = ort.SessionOptions()
        options.add_provider_for_devices(devices[:1], {})
        self.session = ort.InferenceSession(path, options)
        if webgpu.get_ep_name() not in self.session.get_providers():
            raise RuntimeError("ONNX Runtime finds no GPU")
        self.outputs = [output.name for output in self.session.get_outputs()]


class TorchCuda(_OnGpu):
    """Eager PyTorch, replayed in a CUDA graph that holds the transfers too.

    It builds the network that the file is named after. Like xgraph, it takes and gives float32.
    Its host arrays lie in pinned memory, which spares it the copies that xgraph makes.
    """

    name = module = "torch"
    suffix = ".xg"

    def __init__(self, path: Path, inputs: Arrays, settings: Settings) -> None:
        import torch

        from benchmarks.gpu_networks import build

        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        torch.set_grad_enabled(False)
        dtype, layout = getattr(torch, settings.precision), torch.channels_last
        self.model = model = build(path.stem).to("cuda", dtype, memory_format=layout)
        self.inputs = [torch.from_numpy(array).pin_memory() for array in inputs.values()]

        @self.optimized
        def network(*tensors: Any) -> Any:
            cast = [t.to(dtype, memory_format=layout) if t.ndim == 4 else t for t in tensors]
            return model(*cast).float()

        def forward() -> Any:
            return network(*(tensor.to("cuda", non_blocking=True) for tensor in self.inputs))

        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                self.output = forward().cpu().pin_memory()
        self.graph, self.wait = torch.cuda.CUDAGraph(), torch.cuda.synchronize
        with torch.cuda.graph(self.graph):
            self.output.copy_(forward(), non_blocking=True)

    def optimized(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def called(self, inputs: Arrays) -> Call:
        for tensor, array in zip(self.inputs, inputs.values(), strict=True):
            tensor.numpy()[...] = array
        return partial(self._run, self.output.numpy())

    def _run(self, output: np.ndarray) -> np.ndarray:
        self.graph.replay()
        self.wait()
        return output


class TorchCompileCuda(TorchCuda):
    name = "torch.compile"

    def optimized(self, function: Callable[..., Any]) -> Callable[..., Any]:
        import torch

        # Many of these compile at once, so none starts a pool of processes.
        return torch.compile(function, dynamic=False, options={"compile_threads": 1})
