"""The measurements that the manual cites. `python -m benchmarks` lists and runs them."""
