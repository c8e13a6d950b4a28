"""`python -m xgraph` is the `xgraph` command."""

from xgraph.cli import main

if __name__ == "__main__":
    main(prog_name="xgraph")
