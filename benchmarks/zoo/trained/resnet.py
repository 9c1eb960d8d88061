"""ImageNet ResNets from timm (Wightman, Touvron and Jégou, "ResNet strikes back")."""

from pathlib import Path

import timm
import torch
from safetensors.torch import load_file, save_file

from benchmarks.zoo import MODELS
from benchmarks.zoo.export import export_torchscript
from benchmarks.zoo.inputs import Batch, sample_count, save_inputs
from benchmarks.zoo.model import WEIGHTS, Shapes
from benchmarks.zoo.pictures import photographs


class Classifier(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pictures: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.network(pictures),)


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    network = timm.create_model(f"hf-hub:{source}", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    pictures = torch.stack([transform(each) for each in photographs(sample_count(shapes))])
    save_classifier(network, folder, save_inputs(folder, shapes, {"input": pictures}))


def save_classifier(network: torch.nn.Module, folder: Path, batch: Batch) -> None:
    export_torchscript(Classifier(network), folder, batch, ["logits"])
    (folder / WEIGHTS).parent.mkdir(exist_ok=True)
    save_file(network.half().state_dict(), folder / WEIGHTS)


def load(folder: Path) -> torch.nn.Module:
    network = timm.create_model(MODELS[folder.name].source.removeprefix("timm/"))
    if (folder / WEIGHTS).exists():
        network.load_state_dict(load_file(folder / WEIGHTS))
    # Tensor cores convolve in this layout.
    return Classifier(network).to(memory_format=torch.channels_last)
