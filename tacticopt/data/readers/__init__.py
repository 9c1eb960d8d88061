"""The readers that turn `--inputs` into a dataset."""
