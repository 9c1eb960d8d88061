"""The copy of a module that is exported: on the host, and in FP32.

Its export is the same from every device, its reference outputs are exact, and the search is free to
choose each layer's precision.
"""

import copy
from typing import Any

import torch

from tacticopt.dropin.containers import is_from
from tacticopt.dropin.state.contents import Contents

_HALVES = (torch.float16, torch.bfloat16)


def plain(value: Any) -> Any:
    """A tensor, a type or a device, as the twin has it."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", plain(value.dtype))
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


def attentions_in(module: Any) -> list[Any]:
    """The configurations of the transformers models in it, which name their kind of attention."""
    models = (m for m in module.modules() if is_from(type(m), "transformers", "PreTrainedModel"))
    return [each.config for each in models]


def twin_of(module: Any, keeps_sdpa: bool = True) -> Any:
    """The module itself, if it is already so."""
    contents = Contents(module)
    tensors = contents.tensors.values()
    if keeps_sdpa and all(map(_is_plain, tensors)):
        return module
    # Tokenizers and the like are shared, and no weight is copied on its device.
    made = {id(each): each for each in contents.objects.values() if not callable(each)}
    for each in tensors:
        # What was made in inference mode cannot be exported.
        own = plain(each).clone() if each.is_inference() else plain(each)
        is_parameter = isinstance(each, torch.nn.Parameter)
        made[id(each)] = torch.nn.Parameter(own, each.requires_grad) if is_parameter else own
    twin = copy.deepcopy(module, made)
    for layer in twin.modules():
        kept = {k: v for k, v in vars(layer).items() if isinstance(v, torch.device | torch.dtype)}
        vars(layer).update({name: plain(value) for name, value in kept.items()})
        if isinstance(layer, torch.fx.GraphModule):
            _move_graph(layer)
    for config in attentions_in(twin):
        # Kernels for a GPU have no export.
        if not (keeps_sdpa and config._attn_implementation == "sdpa"):
            config._attn_implementation = "eager"
    return twin


def _is_plain(tensor: Any) -> bool:
    return bool(tensor.is_cpu and tensor.dtype not in _HALVES and not tensor.is_inference())


def _move_graph(graph: Any) -> None:
    def moved(value: Any) -> Any:
        return "cpu" if isinstance(value, str) and value.startswith("cuda") else plain(value)

    for node in graph.graph.nodes:
        node.args = torch.fx.node.map_aggregate(node.args, moved)
        node.kwargs = torch.fx.node.map_aggregate(node.kwargs, moved)
        if node.op == "call_method":
            instead = {"half": "float", "bfloat16": "float", "cuda": "cpu"}
            node.target = instead.get(node.target, node.target)
    # At once. Code that Dynamo's graph made lazily in a replay would be undone with its traces.
    torch.fx.GraphModule.recompile(graph)
