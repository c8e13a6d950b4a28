"""Ways to measure and look into graphs. Nothing that builds or runs a graph depends on them."""
