"""ImageNet classifiers from timm, with pictures as files, which the search preprocesses.

EfficientNet is by Tan and Le (Google), and ConvNeXt by Liu and others (Facebook AI).
"""

from pathlib import Path

import numpy as np
import timm

from benchmarks.zoo.inputs import sample_count
from benchmarks.zoo.model import Shapes
from benchmarks.zoo.pictures import save_photographs

from .resnet import load, save_classifier

__all__ = ["load", "prepare"]


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    save_photographs(folder, sample_count(shapes))
    network = timm.create_model(f"hf-hub:{source}", pretrained=True)
    save_classifier(network, folder, {"input": np.zeros((2, *shapes["input"][1:]), np.float32)})
