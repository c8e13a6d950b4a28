"""Models of many kinds as people have them, which `python -m benchmarks.zoo` times."""
