"""Ops that users define, with kernels of their own."""
