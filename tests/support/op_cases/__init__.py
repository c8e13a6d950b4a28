"""Small graphs that between them reach every op, dtype and kernel path."""

from op_cases import (
    elementwise,
    extremes,
    fusions,
    images,
    layouts,
    products,
    rows,
    selections,
    signals,
)
from op_cases.table import CASES

__all__ = [
    "CASES",
    "elementwise",
    "extremes",
    "fusions",
    "images",
    "layouts",
    "products",
    "rows",
    "selections",
    "signals",
]
