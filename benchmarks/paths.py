"""Where the benchmarks' code and prepared files are."""

from pathlib import Path

import platformdirs

CHECKOUT = Path(__file__).resolve().parent.parent
CACHE = Path(platformdirs.user_cache_dir("xgraph")) / "benchmarks"
