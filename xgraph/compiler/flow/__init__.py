"""Cuts a graph with branches, loops or sizes found at run time into blocks that have none."""
