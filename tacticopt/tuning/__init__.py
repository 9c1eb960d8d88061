"""The search: its driver, worker processes and baselines."""
