"""The graph file, .xg, which fbs/xgraph.fbs describes."""
