"""PyTorch's operators, as exported programs, ExecuTorch and its Vulkan payloads call them."""

# Importing these registers their rules.
from xgraph.formats.aten import arithmetic, images, layers, selection, shapes, updates  # noqa: F401
from xgraph.formats.aten.table import RULES, as_declared, call, has_rule, is_in_place, rules_for

__all__ = ["RULES", "as_declared", "call", "has_rule", "is_in_place", "rules_for"]
