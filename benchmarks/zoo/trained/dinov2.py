"""DINOv2 (Oquab and others, Meta AI), which embeds a picture as its class token."""

from pathlib import Path

import torch
from transformers import AutoImageProcessor, Dinov2Model

from benchmarks.zoo.export import export_torchscript
from benchmarks.zoo.inputs import sample_count, save_inputs
from benchmarks.zoo.model import Shapes
from benchmarks.zoo.pictures import photographs

from .pretrained import load_network, save_network

SIZES = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}


class Embedder(torch.nn.Module):
    def __init__(self, source: str | Path) -> None:
        super().__init__()
        self.network = load_network(Dinov2Model, source, sizes=SIZES)

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.network(pixel_values).pooler_output,)


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    processor = AutoImageProcessor.from_pretrained(source)
    pictures = processor(photographs(sample_count(shapes)), return_tensors="pt")
    module = Embedder(source)
    export_torchscript(module, folder, save_inputs(folder, shapes, pictures), ["pooler_output"])
    save_network(module.network, folder)


def load(folder: Path) -> torch.nn.Module:
    return Embedder(folder / "torch")
