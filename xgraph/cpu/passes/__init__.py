"""Passes from primitives to primitives, `select` from primitives to tasks, and passes from tasks to
tasks. `compiler.py` gives their order.
"""
