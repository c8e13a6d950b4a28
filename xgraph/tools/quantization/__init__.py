"""Turns float graphs into quantized ones."""

from xgraph.tools.quantization.quantizer import SCHEMES, quantize
from xgraph.tools.quantization.report import Sensitivity, sensitivity

__all__ = ["SCHEMES", "Sensitivity", "quantize", "sensitivity"]
