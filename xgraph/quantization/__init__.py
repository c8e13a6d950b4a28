"""Turns float graphs into quantized ones."""

from xgraph.quantization.quantizer import SCHEMES, quantize
from xgraph.quantization.report import Sensitivity, sensitivity

__all__ = ["SCHEMES", "Sensitivity", "quantize", "sensitivity"]
