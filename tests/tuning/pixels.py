"""Pictures as bytes, and ImageNet's scaling of them."""

import numpy as np


def pixels(count, side=16):
    return np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)


def imagenet(array):
    scaled = (array / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.moveaxis(scaled, -1, -3).astype("f")
