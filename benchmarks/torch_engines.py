"""`torch.compile` with each of two back ends. Runs in the PyTorch environment."""

import os
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.catalog import MODELS, Arrays
from benchmarks.engines import Call, Engine, Settings


class Compiled(Engine):
    """Its path is a folder for compiled code, which has the name of one of the catalog's models."""

    module = "torch"
    in_torch_environment = True

    def __init__(self, path: Path, inputs: Arrays, settings: Settings) -> None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(path)
        import torch

        from benchmarks.networks import build

        torch.set_num_threads(settings.threads)
        torch.set_grad_enabled(False)
        network = MODELS[path.name].network
        assert network
        self.model = self.compile(build(network, tuple(map(torch.from_numpy, inputs.values()))))

    @abstractmethod
    def compile(self, module: Any) -> Callable[..., Any]: ...

    def called(self, inputs: Arrays) -> Call:
        import torch

        tensors = [torch.from_numpy(np.array(array)) for array in inputs.values()]
        return lambda: self.model(*tensors).numpy()


class CompiledXGraph(Compiled):
    name = "xgraph"

    def compile(self, module: Any) -> Callable[..., Any]:
        import torch

        from xgraph.torch_backend import backend

        return torch.compile(module, backend=backend, fullgraph=True)


class Inductor(Compiled):
    name = "inductor"

    def compile(self, module: Any) -> Callable[..., Any]:
        import torch
        import torch._inductor.config

        # Dynamo reads this too, so it cannot be one of the back end's options.
        torch._inductor.config.freezing = True
        return torch.compile(module, fullgraph=True)
