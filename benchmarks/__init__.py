"""xgraph measured beside its peers. README.md has the commands and the method."""

import os
import sys

# Two of the peers upload usage data by default, from threads that would disturb the timings.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
# NumPy's own threads would spin on after a result is checked, while an engine is being timed.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
