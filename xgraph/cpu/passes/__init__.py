"""The passes that take primitives to tiled stages. `compiler.py` gives their order."""
