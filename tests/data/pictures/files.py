"""Folders of pictures, and a classifier that tells them apart by their colour."""

import numpy as np
from onnx import numpy_helper
from PIL import Image

from tacticopt.core.arrays.saved_sets import CLASS
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import Reading
from tests import cases
from tests.networks import save

COLOURS = ("0-red", "1-green", "2-blue")


def opened(folder, preprocess="unit", dims=(1, 3, 8, 8), dtype="float32", **options):
    specs = [TensorSpec("x", dtype, dims)]
    return open_dataset(folder, specs, Reading(preprocess=preprocess, **options))


def only_input(*arguments, **options):
    (batch,) = opened(*arguments, **options).fitted({})
    return batch.inputs["x"]


def labels_by_name(folder, **options):
    batches = opened(folder, **options).fitted({})
    return {batch.names[0]: batch.labels and int(batch.labels[CLASS][0]) for batch in batches}


def save_picture(path, colour=(200, 100, 50), size=(12, 12), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path, **options)
    return path


def class_folders(folder, counts=(8, 8, 8), mislabelled=0):
    """Every picture differs. So many of the first class are green."""
    for kind, count in enumerate(counts):
        for index in range(count):
            colour = [index % 64, index // 64 + 8 * kind, 0]
            colour[1 if kind == 0 and index < mislabelled else kind] += 180
            save_picture(folder / COLOURS[kind] / f"{kind}-{index:03}.png", tuple(colour))
    return folder


def classifier(folder, batch=4, side=8):
    nodes = [
        cases.node("GlobalAveragePool", ["x"], "means"),
        cases.node("Flatten", ["means"], "flat"),
        cases.node("MatMul", ["flat", "w"], "logits"),
    ]
    tensors = [cases.value("x", [batch, 3, side, side])], [cases.value("logits", [batch, 3])]
    proto = cases.model(nodes, *tensors)
    proto.graph.initializer.append(numpy_helper.from_array(10 * np.eye(3, dtype="f"), "w"))
    return save(proto, folder)
