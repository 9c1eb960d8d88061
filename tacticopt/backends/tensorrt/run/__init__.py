"""TensorRT's runtime half, which is all that a serving host needs."""
