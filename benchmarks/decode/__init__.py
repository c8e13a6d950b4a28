"""Times language models as they generate text, beside llama.cpp and ONNX Runtime GenAI."""
