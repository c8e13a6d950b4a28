"""Turns a graph into the few primitives that every back end implements.

`widen` runs once for a graph; `lower` runs once for each program.
"""
