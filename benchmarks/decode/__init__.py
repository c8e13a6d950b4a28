"""Times language models as they generate text, beside llama.cpp and ONNX Runtime GenAI."""

import os

# ONNX Runtime GenAI reports its use to its maker unless this is set. Child processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
