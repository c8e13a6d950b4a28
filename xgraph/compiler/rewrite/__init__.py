"""Functions from a graph to one that gives the same results."""
