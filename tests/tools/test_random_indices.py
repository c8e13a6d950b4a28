import numpy as np
import pytest

import xgraph as xg


@pytest.mark.parametrize(
    "index",
    [
        lambda i, j: i % 64,
        lambda i, j: i % j,
        lambda i, j: (i * 7 + 3) % 64,
        lambda i, j: (i ^ 5) & 63,
        lambda i, j: i // 4,
        lambda i, j: i >> 2,
        lambda i, j: i - 10,
        lambda i, j: 63 - i,
        lambda i, j: i * 8 + j,
        lambda i, j: i.clip(0, 63),
        lambda i, j: (i + j) % "rows",
    ],
)
def test_indices_cover_their_table(index):
    b = xg.Builder()
    table, i, j = b.input("table", ("rows",)), *(b.input(x, (2000,), "int32") for x in "ij")
    graph = b.output("y", table[index(i, j)]).build()
    inputs = xg.random_inputs(graph, {"rows": 64}) | {"table": np.arange(64, dtype=np.float32)}
    assert set(xg.Session(graph, device="reference").run(inputs)["y"]) == set(range(64))
