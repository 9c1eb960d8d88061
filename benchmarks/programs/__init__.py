"""One module for each NAME of `python -m benchmarks NAME`, with a docstring and a `main()`."""
