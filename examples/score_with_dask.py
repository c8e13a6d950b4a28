"""Scores a data set across Dask workers, each of which compiles the graph once."""

import argparse

import numpy as np
from dask.distributed import Client, LocalCluster, WorkerPlugin, get_worker

import xgraph as xg

FEATURES, HIDDEN, BATCH = 64, 256, 512


def scorer() -> xg.Graph:
    random = np.random.default_rng(0)
    first = random.standard_normal((HIDDEN, FEATURES), np.float32) / FEATURES**0.5
    second = random.standard_normal(HIDDEN, np.float32) / HIDDEN**0.5
    b = xg.Builder()
    hidden = b.input("features", ("rows", FEATURES)).fully_connected(first).relu()
    return b.output("score", (hidden @ second).sigmoid()).build()


class Model(WorkerPlugin):
    """Opens one session on each worker, also on those that join or restart later.

    A session passed to every task would be unpickled, and so compiled, once a task.
    """

    name = "model"

    def __init__(self, graph: xg.Graph) -> None:
        self.graph = graph

    def setup(self, worker: object) -> None:
        # Dask already gives each core a task. Its threads may share the session.
        self.session = xg.Session(self.graph, threads=1)


def score_batch(rows: np.ndarray) -> np.ndarray:
    return get_worker().plugins[Model.name].session(rows)


def score(client: Client, graph: xg.Graph, rows: np.ndarray) -> np.ndarray:
    client.register_plugin(Model(graph))
    batches = client.scatter([rows[start : start + BATCH] for start in range(0, len(rows), BATCH)])
    return np.concatenate(client.gather(client.map(score_batch, batches)))


def local_cluster(workers: int, **options: object) -> LocalCluster:
    """Listens on the loopback interface alone."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        **options,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()

    rows = np.random.default_rng(1).standard_normal((arguments.rows, FEATURES), np.float32)
    with local_cluster(arguments.workers) as cluster, Client(cluster) as client:
        scores = score(client, scorer(), rows)
    print(f"scored {len(scores)} rows on {arguments.workers} workers; mean {scores.mean():.4f}")


if __name__ == "__main__":
    main()
