"""Finding what a model must keep in FP32, from its graph and its constants alone."""
