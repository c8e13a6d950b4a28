"""Build, save and run tensor graphs on the CPU or on Vulkan."""

from xgraph.builder import Builder
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir.quant import Quant
from xgraph.session import Session
from xgraph.value import Value

__version__ = "0.1.0"

__all__ = ["Builder", "Error", "Graph", "Quant", "Session", "Value"]
