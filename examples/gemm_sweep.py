"""Times square matrix products over sizes and number formats, and plots them."""

import argparse
from pathlib import Path

import numpy as np

import xgraph as xg


def gemm(size: int, scheme: str) -> xg.Graph:
    weights = np.random.default_rng(0).standard_normal((size, size), np.float32)
    b = xg.Builder()
    graph = b.output("y", b.input("x", (size, size)).fully_connected(weights)).build()
    if scheme == "float32":
        return graph
    return xg.quantize(graph, scheme, [xg.random_inputs(graph)], progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[32, 64, 128, 256, 512, 1024])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=0.25, help="for each case")
    parser.add_argument("--folder", type=Path, default=Path(), help="where the files go")
    arguments = parser.parse_args()

    results = xg.bench(
        gemm,
        size=arguments.sizes,
        scheme=["float32", "int8"],
        device=arguments.device,
        seconds=arguments.seconds,
    )
    print(results)
    results.save(arguments.folder / "gemm.json")
    results.plot(arguments.folder / "gemm.png", x="size")
    results.plot_roofline(arguments.folder / "gemm-roofline.png")
    print(f"wrote gemm.json, gemm.png and gemm-roofline.png in {arguments.folder.resolve()}")


if __name__ == "__main__":
    main()
