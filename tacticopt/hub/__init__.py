"""Pretrained models by name: their files, their processors and their PyTorch modules."""
