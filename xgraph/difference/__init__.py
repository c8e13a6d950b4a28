"""`diff`: what changed between two graphs."""

from xgraph.difference.report import Diff, Difference, diff

__all__ = ["Diff", "Difference", "diff"]
