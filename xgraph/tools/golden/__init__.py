"""Golden files: what the `xgraph_golden` fixture compares."""
