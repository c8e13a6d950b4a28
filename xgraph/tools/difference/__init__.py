"""`diff`: what changed between two graphs."""

from xgraph.tools.difference.report import Diff, Difference, diff

__all__ = ["Diff", "Difference", "diff"]
