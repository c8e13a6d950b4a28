"""Describes a primitive as tasks for the native kernels, and packs their weights."""
