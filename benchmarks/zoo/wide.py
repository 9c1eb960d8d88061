"""The wide set: architectures with seeded random weights, which need no download.

One of each family was drawn and set aside, before any was timed. No change to tacticopt may be
led by those. Do not change a size or the order either: the figures would stop being comparable.
"""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .model import ASIDE, WIDE, Model, parse_shapes


@dataclass(frozen=True)
class Architecture:
    name: str
    # "timm", "torchvision", or the class in Transformers, with the part to take after a dot.
    maker: str
    shape: str = "16x3x224x224"
    # Where it differs from the maker's defaults.
    config: Mapping[str, object] = field(default_factory=dict)
    dynamo: bool = False


_SWIN2SR = {
    "embed_dim": 60,
    "depths": [2] * 4,
    "num_heads": [6] * 4,
    "upsampler": "pixelshuffledirect",
}
_NO_BACKBONE = {"weights_backbone": None}
_SHALLOW = {"num_hidden_layers": 4, "vocab_size": 32}

FAMILIES = {
    "mobile": (
        Architecture("mobilenet_v2", "torchvision"),
        Architecture("shufflenet_v2_x1_0", "torchvision"),
        Architecture("mobilenetv3_large_100", "timm", dynamo=True),
    ),
    "grouped": (
        Architecture("resnext50_32x4d", "torchvision"),
        Architecture("regnety_016", "timm"),
        Architecture("regnet_x_3_2gf", "torchvision"),
    ),
    "windowed": (
        Architecture("swin_tiny_patch4_window7_224", "timm"),
        Architecture("twins_svt_small", "timm"),
        Architecture("swin2sr", "Swin2SRForImageSuperResolution", "4x3x64x64", _SWIN2SR),
    ),
    "hybrid": (
        Architecture("mobilevit_s", "timm", "16x3x256x256"),
        Architecture("levit_256", "timm"),
        Architecture("edgenext_small", "timm", "16x3x256x256"),
    ),
    "segmentation": (
        Architecture("deeplabv3_resnet50", "torchvision", "1x3x520x520", _NO_BACKBONE),
        Architecture("lraspp_mobilenet_v3_large", "torchvision", "2x3x520x520", _NO_BACKBONE),
        Architecture(
            "segformer_b0",
            "SegformerForSemanticSegmentation",
            "2x3x512x512",
            {"num_labels": 150},
            dynamo=True,
        ),
    ),
    "decoders": (
        Architecture("depth_anything_small", "DepthAnythingForDepthEstimation", "1x3x518x518"),
        Architecture("speecht5_hifigan", "SpeechT5HifiGan", "1x400x80"),
        Architecture("glpn", "GLPNForDepthEstimation", "2x3x480x640"),
    ),
    "video": (
        Architecture("r3d_18", "torchvision", "4x3x16x112x112", dynamo=True),
        Architecture("r2plus1d_18", "torchvision", "2x3x16x112x112"),
        Architecture("s3d", "torchvision", "2x3x16x224x224"),
    ),
    "speech and recurrent": (
        Architecture("wav2vec2_conformer", "Wav2Vec2ConformerForCTC", "2x160000", _SHALLOW),
        Architecture("encodec", "EncodecModel.decoder", "2x128x150"),
        Architecture("sequencer2d_s", "timm", "4x3x224x224"),
    ),
}
# In no group: its layers are like those of the trained wav2vec2, whose forms it can reuse.
HUBERT = Architecture("hubert", "HubertForCTC", "2x160000", _SHALLOW)


def wide_models() -> Iterator[Model]:
    chance = random.Random(0)
    for family in FAMILIES.values():
        drawn = chance.choice(family)
        yield from (_model(each, ASIDE if each is drawn else WIDE) for each in family)
    yield _model(HUBERT, None)


def _model(architecture: Architecture, group: str | None) -> Model:
    library = architecture.maker if architecture.maker.islower() else "transformers"
    shapes = f"input:{architecture.shape}"

    def prepare(folder: Path) -> None:
        from . import random_weights

        folder.mkdir(parents=True, exist_ok=True)
        random_weights.prepare(architecture, folder, parse_shapes(shapes))

    return Model(
        name=architecture.name,
        source=library,
        shapes=shapes,
        options=(),
        group=group,
        packages=("torch", "onnx", library, *["onnxscript"] * architecture.dynamo),
        data_packages=(),
        prepare=prepare,
        torch_module=None,
    )
