"""The DETR object detector (Carion and others, Facebook AI), trained on COCO."""

from pathlib import Path

import numpy as np
import torch
from transformers import DetrForObjectDetection

from benchmarks.zoo.export import export_torchscript
from benchmarks.zoo.model import Shapes
from benchmarks.zoo.pictures import save_photographs

from .pretrained import UNMASKED_SDPA, load_network, save_network

PICTURES = 72


class Detector(torch.nn.Module):
    def __init__(self, source: str | Path, attention: str = "sdpa") -> None:
        super().__init__()
        self.network = load_network(DetrForObjectDetection, source, attention, {"num_labels": 91})

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        found = self.network(pixel_values)
        return found.logits, found.pred_boxes


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    save_photographs(folder, PICTURES)
    module = Detector(source)
    example = {"pixel_values": np.zeros(shapes["pixel_values"], np.float32)}
    export_torchscript(module, folder, example, ["logits", "pred_boxes"])
    save_network(module.network, folder)


def load(folder: Path) -> torch.nn.Module:
    # Tensor cores convolve in this layout.
    return Detector(folder / "torch", UNMASKED_SDPA).to(memory_format=torch.channels_last)
