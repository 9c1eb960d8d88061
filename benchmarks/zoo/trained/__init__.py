"""One file for each trained model, with `prepare` and, if it runs in PyTorch, `load`."""
