"""An entry of the registry."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

Shapes = dict[str, tuple[int, ...]]

# In a model's folder.
WEIGHTS = Path("torch/model.safetensors")

# The groups, each of which has a geometric mean of its own.
ZOO, NEWCOMERS, WIDE, ASIDE = GROUPS = ("zoo", "newcomers", "wide", "aside")


@dataclass(frozen=True)
class Model:
    """A model. Both of its functions take the model's own folder."""

    name: str
    source: str
    # In trtexec's grammar, and in the order of the ONNX inputs.
    shapes: str
    # More options for its search.
    options: tuple[str, ...]
    # The one of GROUPS in whose mean it counts, if any.
    group: str | None
    # What `prepare` needs, by pip's names. Data packages need none of their dependencies.
    packages: tuple[str, ...]
    data_packages: tuple[str, ...]
    # Writes model.onnx, inputs/ and, where there is a PyTorch model, torch/.
    prepare: Callable[[Path], None]
    # Loads torch/ offline, in float32 and eval mode; without WEIGHTS, the weights are random. The
    # module takes the ONNX inputs in their order and returns a tuple of the ONNX outputs.
    torch_module: Callable[[Path], torch.nn.Module] | None


def define(
    name: str,
    *,
    source: str,
    shapes: str,
    packages: tuple[str, ...],
    data_packages: tuple[str, ...] = (),
    options: tuple[str, ...] = (),
    module: str | None = None,
    group: str | None = ZOO,
    in_torch: bool = True,
) -> Model:
    """A trained model, whose work is done by the file `module`, by default of the same name."""

    def recipe() -> ModuleType:
        return import_module(f".trained.{module or name}", __package__)

    def prepare(folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        recipe().prepare(folder, source, parse_shapes(shapes))

    def torch_module(folder: Path) -> torch.nn.Module:
        return recipe().load(folder).eval().requires_grad_(False)

    return Model(
        name=name,
        source=source,
        shapes=shapes,
        options=options,
        group=group,
        packages=packages,
        data_packages=data_packages,
        prepare=prepare,
        torch_module=torch_module if in_torch else None,
    )


def parse_shapes(shapes: str) -> Shapes:
    pairs = (each.rsplit(":", 1) for each in shapes.split(","))
    return {name: tuple(map(int, sizes.split("x"))) for name, sizes in pairs}
