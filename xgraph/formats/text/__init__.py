"""The text form of a graph: one node a line, in Python's syntax. It is parsed, never run."""

from xgraph.formats.text.reader import read
from xgraph.formats.text.writer import chunks, digest_chunks, to_text

__all__ = ["chunks", "digest_chunks", "read", "to_text"]
