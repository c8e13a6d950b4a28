"""`diff`: what changed between two graphs."""

from xgraph.difference.report import Diff, Difference, array_change, diff

__all__ = ["Diff", "Difference", "array_change", "diff"]
