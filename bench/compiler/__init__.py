"""The compiler beside eager PyTorch and TorchInductor: `python -m bench.compiler --help`."""
