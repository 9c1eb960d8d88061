"""A labelled classifier: a linear head, fitted on Fashion-MNIST, on a frozen ImageNet network.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence).
The head is fitted on pictures of the training set, and `inputs/` holds pictures of the test set.
"""

import gzip
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torchvision import transforms

from benchmarks.zoo.export import export_torchscript
from benchmarks.zoo.model import Shapes

from .resnet import Classifier

# Where Debian's and Ubuntu's package installs the data.
DATA = Path("/usr/share/datasets/fashion-mnist")
CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot"
FITTED_ON = 4000
VALIDATED_ON = 5000


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    if not DATA.is_dir():
        raise SystemExit("Fashion-MNIST is missing. Run: sudo apt install dataset-fashion-mnist")
    names = [f"{number}-{name}" for number, name in enumerate(CLASSES.split())]
    for index, (picture, label) in enumerate(_samples("t10k", VALIDATED_ON)):
        (place := folder / "inputs" / names[label]).mkdir(parents=True, exist_ok=True)
        picture.save(place / f"{index:04}.png")

    network = timm.create_model(f"hf-hub:{source}", pretrained=True, num_classes=0).eval()
    pictures, labels = zip(*_samples("train", FITTED_ON), strict=True)
    features = np.concatenate(
        [_features(network, pictures[start : start + 16]) for start in range(0, FITTED_ON, 16)]
    )
    fitted = LogisticRegression(max_iter=2000).fit(features, labels)
    network.reset_classifier(len(names))
    network.get_classifier().load_state_dict(
        {"weight": torch.from_numpy(fitted.coef_), "bias": torch.from_numpy(fitted.intercept_)}
    )
    example = {"input": np.zeros((1, *shapes["input"][1:]), np.float32)}
    export_torchscript(Classifier(network), folder, example, ["logits"])


def _samples(part: str, count: int) -> list[tuple[Image.Image, int]]:
    def read(name: str, header: int) -> np.ndarray:
        data = gzip.decompress((DATA / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    pictures = read("images-idx3", 16).reshape(-1, 28, 28)[:count]
    labels = read("labels-idx1", 8)[:count].tolist()
    return list(zip(map(Image.fromarray, pictures), labels, strict=True))


@torch.inference_mode()
def _features(network: torch.nn.Module, pictures: tuple[Image.Image, ...]) -> np.ndarray:
    normalize = transforms.Normalize(*(network.pretrained_cfg[key] for key in ("mean", "std")))
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalize]
    batch = torch.stack([transforms.Compose(steps)(each.convert("RGB")) for each in pictures])
    return network(batch.contiguous(memory_format=torch.channels_last)).numpy()
