"""Lets NumPy's own functions record nodes, and traces functions that are written with them."""
