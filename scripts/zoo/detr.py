"""The DETR object detector (Carion and others, Facebook AI), trained on COCO."""

from pathlib import Path

import torch
from PIL import ImageOps
from transformers import AutoImageProcessor, DetrForObjectDetection

from .export import export_torchscript
from .inputs import save_inputs
from .model import Shapes
from .pictures import picture
from .pretrained import UNMASKED_SDPA, load_network, save_network

# These show things of COCO's classes. Without any, every box would be noise.
SCENES = ("coffee", "motorcycle")


class Detector(torch.nn.Module):
    def __init__(self, source: str | Path, attention: str = "sdpa") -> None:
        super().__init__()
        self.network = load_network(DetrForObjectDetection, source, attention)

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        found = self.network(pixel_values)
        return found.logits, found.pred_boxes


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    height, width = shapes["pixel_values"][2:]
    scenes = [ImageOps.fit(picture(name), (width, height)) for name in SCENES]
    processor = AutoImageProcessor.from_pretrained(source)
    batch = save_inputs(folder, shapes, processor(scenes, do_resize=False, return_tensors="pt"))
    module = Detector(source)
    export_torchscript(module, folder, batch, ["logits", "pred_boxes"])
    save_network(module.network, folder)


def load(folder: Path) -> torch.nn.Module:
    # Tensor cores convolve in this layout.
    return Detector(folder / "torch", UNMASKED_SDPA).to(memory_format=torch.channels_last)
