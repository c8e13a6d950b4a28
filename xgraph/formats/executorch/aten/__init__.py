"""PyTorch's operators, as Vulkan payloads and a program's own instructions call them."""

from xgraph.formats.executorch.aten import arithmetic, images, layers, shapes
from xgraph.formats.executorch.aten.table import RULES, call, is_in_place, rules_for

__all__ = ["RULES", "arithmetic", "call", "images", "is_in_place", "layers", "rules_for", "shapes"]
