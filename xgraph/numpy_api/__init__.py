"""Lets NumPy's own functions record nodes, and traces functions that are written with them."""

from xgraph.numpy_api import searching, statistics  # noqa: F401  (They add their functions.)
