"""Accuracy metrics, one for each kind of `--gate`."""
