"""Devices, and the memory and the pipelines that programs use on them."""
