"""Export the benchmark's models to ONNX, and cut real pictures into input sets.

Usage: python -m benchmarks export_models FOLDER [NAME ...]
Needs torch, torchvision, timm, transformers and scikit-image. The weights are seeded and random.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

# The colour photographs that come with scikit-image.
PHOTOGRAPHS = [
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "retina.jpg",
]
CROPS_EACH = 16
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def export(
    module: torch.nn.Module,
    inputs: dict[str, torch.Tensor],
    output: str,
    path: Path,
    open_batch: bool = False,
) -> None:
    draft = path.with_suffix(".draft")
    torch.onnx.export(
        module.eval(),
        tuple(inputs.values()),
        str(draft),
        input_names=list(inputs),
        output_names=[output],
        dynamic_axes={name: {0: "batch"} for name in (*inputs, output)} if open_batch else None,
        opset_version=17,
        dynamo=False,
    )
    draft.replace(path)


def export_torchvision(name: str, path: Path, batch: int | None = 1) -> None:
    import torchvision

    image = torch.randn(batch or 1, 3, 224, 224)
    export(getattr(torchvision.models, name)(), {"image": image}, "logits", path, not batch)


def export_timm(name: str, path: Path, batch: int) -> None:
    import timm

    module = timm.create_model(name)
    export(module, {"image": torch.randn(batch, 3, 224, 224)}, "logits", path)


def export_bert(path: Path) -> None:
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            config = transformers.BertConfig(attn_implementation="eager")
            self.bert = transformers.BertModel(config, add_pooling_layer=False)

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            return self.bert(input_ids=ids, attention_mask=mask).last_hidden_state

    ids = torch.randint(0, 30000, (1, 128))
    # With nothing masked, tracing would leave the mask out of the graph.
    mask = (torch.arange(128) < 100).long().unsqueeze(0)
    export(Encoder(), {"input_ids": ids, "attention_mask": mask}, "hidden", path)


def export_pictures(path: Path) -> None:
    """Random crops, photograph by photograph, so that the two halves show different things."""
    import skimage
    from PIL import Image
    from torchvision import transforms

    prepare = transforms.Compose(
        [
            transforms.RandomResizedCrop(224, scale=(0.15, 1.0)),
            transforms.ToTensor(),
            transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )
    folder = Path(skimage.__file__).parent / "data"
    photographs = [Image.open(folder / name).convert("RGB") for name in PHOTOGRAPHS]
    crops = [prepare(each) for each in photographs for _ in range(CROPS_EACH)]
    np.save(draft := path.with_suffix(".draft.npy"), torch.stack(crops).numpy())
    draft.replace(path)


EXPORTERS: dict[str, Callable[[Path], None]] = {
    "resnet18": partial(export_torchvision, "resnet18"),
    "resnet50": partial(export_torchvision, "resnet50"),
    "resnet50-b32": partial(export_torchvision, "resnet50", batch=32),
    "resnet50-open": partial(export_torchvision, "resnet50", batch=None),
    "mobilenetv3": partial(export_timm, "mobilenetv3_large_100", batch=1),
    "bert-base": export_bert,
    "vit-s": partial(export_timm, "vit_small_patch16_224", batch=8),
    "pictures": export_pictures,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EXPORTERS))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(EXPORTERS):
        parser.error(f"There is no {min(unknown)}. Give some of: {', '.join(EXPORTERS)}.")
    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    for model in arguments.names or EXPORTERS:
        torch.manual_seed(0)
        EXPORTERS[model](folder / f"{model}.{'npy' if model == 'pictures' else 'onnx'}")
