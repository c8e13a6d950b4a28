"""PyTorch's operators, as exported programs, ExecuTorch and its Vulkan payloads call them."""

from xgraph.formats.aten import arithmetic, images, layers, selection, shapes
from xgraph.formats.aten.table import RULES, call, is_in_place, rules_for

__all__ = [
    "RULES",
    "arithmetic",
    "call",
    "images",
    "is_in_place",
    "layers",
    "rules_for",
    "selection",
    "shapes",
]
