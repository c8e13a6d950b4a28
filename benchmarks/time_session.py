"""Does what time_program.c does, in Python: ENGINE MODEL CACHE THREADS INPUT OUTPUT RUNS.

It imports only what a user's script would, since its imports are timed.
"""

import sys
import time

import numpy as np


def main(engine: str, model: str, cache: str, threads: str, given: str, to: str, runs: str) -> None:
    x = np.load(given)
    if engine == "xgraph":
        import xgraph as xg

        run = xg.Session(xg.load(model), threads=int(threads), cache=cache)
    else:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads = int(threads)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = ort.InferenceSession(cache, options, providers=["CPUExecutionProvider"])
        name = session.get_inputs()[0].name

        def run(x: np.ndarray) -> np.ndarray:
            return session.run(None, {name: x})[0]

    run(x).tofile(to)
    print(flush=True)
    for _ in range(int(runs)):
        start = time.perf_counter()
        run(x)
        print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
