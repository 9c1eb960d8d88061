"""Engines in the place of a PyTorch module's `forward`: `optimize`, and `torch.compile`."""
