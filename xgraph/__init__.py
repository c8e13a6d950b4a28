"""Build, save and run tensor graphs on the CPU or on Vulkan."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# In a checkout, this finds the compiled extensions of the installed package.
__path__ = pkgutil.extend_path(__path__, __name__)

from xgraph import forking  # noqa: F401  # Importing it registers its hooks.
from xgraph.builder import Builder
from xgraph.errors import Error
from xgraph.graph import Graph, Port, StatePort, Tensor
from xgraph.ir.dynamic_size import DynamicSize
from xgraph.ir.quant import Quant
from xgraph.value import Value

if TYPE_CHECKING:
    from xgraph import vulkan
    from xgraph.custom.op import CustomOp, custom_op
    from xgraph.deploy import get_include, get_library_dir
    from xgraph.deploy.compiler import compile
    from xgraph.formats import load
    from xgraph.numpy_api.tracing import trace
    from xgraph.runtime.session import Session
    from xgraph.runtime.state import State
    from xgraph.tools.bench import bench
    from xgraph.tools.compare import Comparison, Finding, compare
    from xgraph.tools.difference import diff
    from xgraph.tools.difference.report import Diff, Difference
    from xgraph.tools.gate import Change, Changes
    from xgraph.tools.inputs import random_inputs
    from xgraph.tools.profile import Plan, PlanStep, Profile, TimedStep
    from xgraph.tools.quantization import quantize, sensitivity
    from xgraph.tools.quantization.report import Sensitivity
    from xgraph.tools.ratios import Ratio
    from xgraph.tools.result import Result
    from xgraph.tools.results import Results
    from xgraph.tools.sweeps import random_sizes

__version__ = "0.1.0"

__all__ = [
    "Builder",
    "Change",
    "Changes",
    "Comparison",
    "CustomOp",
    "Diff",
    "Difference",
    "DynamicSize",
    "Error",
    "Finding",
    "Graph",
    "Plan",
    "PlanStep",
    "Port",
    "Profile",
    "Quant",
    "Ratio",
    "Result",
    "Results",
    "Sensitivity",
    "Session",
    "State",
    "StatePort",
    "Tensor",
    "TimedStep",
    "Value",
    "bench",
    "compare",
    "compile",
    "custom_op",
    "diff",
    "get_include",
    "get_library_dir",
    "load",
    "quantize",
    "random_inputs",
    "random_sizes",
    "sensitivity",
    "trace",
    "vulkan",
]

#: Names whose modules load on first use.
_LAZY = {
    "Change": "tools.gate",
    "Changes": "tools.gate",
    "Comparison": "tools.compare",
    "CustomOp": "custom.op",
    "Diff": "tools.difference.report",
    "Difference": "tools.difference.report",
    "Finding": "tools.compare",
    "Plan": "tools.profile",
    "PlanStep": "tools.profile",
    "Profile": "tools.profile",
    "Ratio": "tools.ratios",
    "Result": "tools.result",
    "Results": "tools.results",
    "Sensitivity": "tools.quantization.report",
    "Session": "runtime.session",
    "State": "runtime.state",
    "TimedStep": "tools.profile",
    "bench": "tools.bench",
    "compare": "tools.compare",
    "compile": "deploy.compiler",
    "custom_op": "custom.op",
    "diff": "tools.difference",
    "get_include": "deploy",
    "get_library_dir": "deploy",
    "load": "formats",
    "quantize": "tools.quantization",
    "random_inputs": "tools.inputs",
    "random_sizes": "tools.sweeps",
    "sensitivity": "tools.quantization",
    "trace": "numpy_api.tracing",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "vulkan":
            return importlib.import_module("xgraph.vulkan")
        if name not in _LAZY:
            raise AttributeError(f"module 'xgraph' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"xgraph.{_LAZY[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
