"""The Vision Transformer (Dosovitskiy and others, Google), as an ImageNet classifier."""

from pathlib import Path

import torch
from transformers import AutoImageProcessor, ViTForImageClassification

from benchmarks.zoo.export import export_dynamo
from benchmarks.zoo.inputs import sample_count, save_inputs
from benchmarks.zoo.model import Shapes
from benchmarks.zoo.pictures import photographs

from .pretrained import UNMASKED_SDPA, load_network, save_network


class Classifier(torch.nn.Module):
    def __init__(self, source: str | Path, attention: str = "sdpa") -> None:
        super().__init__()
        self.network = load_network(
            ViTForImageClassification, source, attention, {"num_labels": 1000}
        )

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.network(pixel_values).logits,)


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    processor = AutoImageProcessor.from_pretrained(source)
    pictures = processor(photographs(sample_count(shapes)), return_tensors="pt")
    module = Classifier(source)
    export_dynamo(module, folder, save_inputs(folder, shapes, pictures), ["logits"])
    save_network(module.network, folder)


def load(folder: Path) -> torch.nn.Module:
    return Classifier(folder / "torch", UNMASKED_SDPA)
