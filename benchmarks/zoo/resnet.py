"""ImageNet ResNets from timm (Wightman, Touvron and Jégou, "ResNet strikes back")."""

import json
from pathlib import Path

import timm
import torch
from safetensors.torch import load_file, save_file

from .export import export_torchscript
from .inputs import sample_count, save_inputs
from .model import Shapes
from .pictures import photographs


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
    batch = save_inputs(folder, shapes, {"input": pictures})
    export_torchscript(Classifier(network), folder, batch, ["logits"])

    (folder / "torch").mkdir(exist_ok=True)
    config = {"architecture": network.pretrained_cfg["architecture"]}
    (folder / "torch" / "config.json").write_text(json.dumps(config))
    save_file(network.half().state_dict(), folder / "torch" / "model.safetensors")


def load(folder: Path) -> torch.nn.Module:
    config = json.loads((folder / "torch" / "config.json").read_text())
    network = timm.create_model(config["architecture"])
    network.load_state_dict(load_file(folder / "torch" / "model.safetensors"))
    # Tensor cores convolve in this layout.
    return Classifier(network).to(memory_format=torch.channels_last)
