"""Load and keep the PyTorch models that come from Transformers."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.zoo.model import WEIGHTS

Network = TypeVar("Network", bound=PreTrainedModel)

# Under torch.compile, Transformers gives SDPA a mask even when nothing is masked, which rules out
# the flash kernel. It makes no mask for an attention function that is registered without one.
UNMASKED_SDPA = "unmasked"
AttentionInterface.register(UNMASKED_SDPA, sdpa_attention_forward)


def load_network(
    kind: type[Network],
    source: str | Path,
    attention: str = "sdpa",
    sizes: Mapping[str, int] | None = None,
    **options: Any,
) -> Network:
    """Load from a repository's name, or offline from a folder.

    A folder without weights gives random ones. `sizes` is where the model differs from the
    default configuration of its kind.
    """
    if isinstance(source, Path) and not (source / WEIGHTS.name).exists():
        return kind(kind.config_class(attn_implementation=attention, **(sizes or {})), **options)
    return kind.from_pretrained(
        source,
        dtype=torch.float32,
        attn_implementation=attention,
        local_files_only=isinstance(source, Path),
        **options,
    )


def save_network(network: PreTrainedModel, folder: Path) -> None:
    """Keep the weights in FP16, which halves the folder and is the precision they are raced in."""
    copy.deepcopy(network).half().save_pretrained(folder / "torch")
