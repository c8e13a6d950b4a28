"""The graph file, .xg, which fbs/xgraph.fbs describes."""

from xgraph.formats.binary.reader import read
from xgraph.formats.binary.writer import chunks

__all__ = ["chunks", "read"]
