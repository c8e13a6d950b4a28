"""What a graph is made of: dimensions, dtypes, quantization parameters and nodes."""
