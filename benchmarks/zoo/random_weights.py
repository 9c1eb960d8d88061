"""Make an architecture of the wide set, with random weights that behave like trained ones.

As the libraries initialize them, activations fade to nothing, residual branches are switched off,
and many tensors are equal, which a search would merge.
"""

from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize

from .export import export_dynamo, export_torchscript
from .inputs import sample_count, save_inputs
from .model import Shapes
from .wide import Architecture

# Taking the whole mean away makes a deep random network chaotic: each layer enlarges rounding
# errors. Taking none away makes it forget its input.
CENTRING = 0.3
BRANCH_SCALE = 0.2
CONDITIONED_ON = 4


class FirstOutput(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, signal: torch.Tensor) -> tuple[torch.Tensor]:
        result = self.network(signal)
        return (next(iter(result.values())) if isinstance(result, dict) else result,)


def prepare(architecture: Architecture, folder: Path, shapes: Shapes) -> None:
    torch.manual_seed(0)
    signals = smooth_noise(sample_count(shapes), shapes["input"][1:])
    module = FirstOutput(create(architecture)).eval()
    condition(module, signals[:CONDITIONED_ON])
    export = export_dynamo if architecture.dynamo else export_torchscript
    with torch.no_grad():
        export(
            module, folder, save_inputs(folder, shapes, {"input": signals}), ["output"], dynamic={}
        )


def create(architecture: Architecture) -> nn.Module:
    """Only the library that makes it is imported, since each takes seconds."""
    if architecture.maker == "timm":
        import timm

        return timm.create_model(architecture.name, **architecture.config)
    if architecture.maker == "torchvision":
        import torchvision

        return torchvision.models.get_model(architecture.name, **architecture.config)
    import transformers

    name, _, part = architecture.maker.partition(".")
    kind = getattr(transformers, name)
    return kind(kind.config_class(**architecture.config)).get_submodule(part)


def smooth_noise(count: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Coarse patches with fine grain. Samples of white noise would all look alike once pooled."""
    grain = torch.randn(count, *shape)
    if len(shape) == 1:
        return grain
    coarse = torch.randn(count, shape[0], *[3] * len(shape[1:]))
    return nn.functional.layer_norm(2 * nn.functional.interpolate(coarse, shape[1:]) + grain, shape)


@torch.no_grad()
def condition(module: nn.Module, signals: torch.Tensor) -> None:
    """Give each layer an output of about unit size on these signals, in one pass."""
    for layer in [each for each in module.modules() if parametrize.is_parametrized(each)]:
        parametrize.remove_parametrizations(layer, "weight")
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            parameter.zero_()
        if parameter.min() == parameter.max():
            _vary(name, parameter)
    hooks = []
    for layer in module.modules():
        if isinstance(layer, _BatchNorm):
            hooks.append(layer.register_forward_pre_hook(_set_statistics))
        elif isinstance(layer, _ConvNd | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            hooks.append(layer.register_forward_hook(_rescale))
    module(signals)
    for hook in hooks:
        hook.remove()


def _vary(name: str, parameter: torch.Tensor) -> None:
    if parameter.dim() == 1 and name.endswith(("weight", "gamma", "gamma_xca", "lambda1")):
        parameter.clamp_(min=BRANCH_SCALE).mul_(torch.empty_like(parameter).uniform_(0.8, 1.2))
    else:
        parameter.add_(0.05 * torch.randn_like(parameter))


def _set_statistics(layer: _BatchNorm, inputs: tuple[torch.Tensor]) -> None:
    channels = inputs[0].transpose(0, 1).flatten(1)
    layer.running_mean.copy_(CENTRING * channels.mean(1))
    # One variance for all, or a channel that is quiet on these signals would be blown up.
    layer.running_var.fill_((channels - layer.running_mean[:, None]).square().mean())


def _rescale(layer: nn.Module, _: object, output: torch.Tensor) -> torch.Tensor:
    size = output.square().mean().sqrt()
    # A head with one channel is often followed by a ReLU, which would leave nothing.
    if len(layer.weight) == 1 and output.mean() < 0:
        size = -size
    for parameter in layer.parameters(recurse=False):
        parameter.div_(size)
    return output / size
