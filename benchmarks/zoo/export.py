"""Export to ONNX as users do, with either of PyTorch's exporters and no tuning."""

from collections.abc import Mapping
from pathlib import Path

import torch

from .inputs import Batch

# The names of the dynamic dimensions, by axis.
Axes = Mapping[int, str]
BATCH: Axes = {0: "batch"}


def export_torchscript(
    module: torch.nn.Module,
    folder: Path,
    batch: Batch,
    outputs: list[str],
    axes: Mapping[str, Axes] | None = None,
    *,
    dynamic: Axes = BATCH,
) -> None:
    """Export at opset 17. A tensor that `axes` does not name has the axes of `dynamic`."""
    torch.onnx.export(
        module.eval(),
        tuple(map(torch.from_numpy, batch.values())),
        str(folder / "model.onnx"),
        input_names=list(batch),
        output_names=outputs,
        dynamic_axes={name: (axes or {}).get(name, dynamic) for name in (*batch, *outputs)},
        opset_version=17,
        dynamo=False,
    )


def export_dynamo(
    module: torch.nn.Module,
    folder: Path,
    batch: Batch,
    outputs: list[str],
    *,
    dynamic: Axes = BATCH,
) -> None:
    """Export at opset 18. The weights go to model.onnx.data."""
    torch.onnx.export(
        module.eval(),
        tuple(map(torch.from_numpy, batch.values())),
        str(folder / "model.onnx"),
        input_names=list(batch),
        output_names=outputs,
        dynamic_shapes=tuple(dict(dynamic) for _ in batch),
        opset_version=18,
        dynamo=True,
        verbose=False,
    )
