"""Times jaxmps beside XLA, PyTorch and the memory floor. Run `python -m benchmarks --help`."""
