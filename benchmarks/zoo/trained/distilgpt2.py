"""One decoding step of DistilGPT2 (Hugging Face), with a key-value cache.

The inputs and outputs have the names that Optimum gives them.
"""

from pathlib import Path

import torch
from transformers import AutoTokenizer, DynamicCache, GPT2LMHeadModel

from benchmarks.zoo.export import export_torchscript
from benchmarks.zoo.inputs import sample_count, save_inputs
from benchmarks.zoo.model import Shapes
from benchmarks.zoo.sentences import paragraphs

from .pretrained import load_network, save_network

# Some paragraphs of this length fill the cache, and the others leave a little padding.
MIN_WORDS = 70


class DecodingStep(torch.nn.Module):
    def __init__(self, source: str | Path) -> None:
        super().__init__()
        self.network = load_network(GPT2LMHeadModel, source, sizes={"n_layer": 6})

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        *past: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        step = self.network(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=DynamicCache(list(zip(past[::2], past[1::2], strict=True))),
            use_cache=True,
        )
        layers = step.past_key_values.layers
        return step.logits, *(tensor for layer in layers for tensor in (layer.keys, layer.values))


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    module = DecodingStep(source)
    batch = save_inputs(folder, shapes, _last_step(module, source, shapes))
    past = [name for name in shapes if name.startswith("past_key_values")]
    present = [name.replace("past_key_values", "present") for name in past]
    axes = {
        "attention_mask": {0: "batch", 1: "past + 1"},
        **{name: {0: "batch", 2: "past"} for name in past},
        **{name: {0: "batch", 2: "past + 1"} for name in present},
    }
    export_torchscript(module, folder, batch, ["logits", *present], axes)
    save_network(module.network, folder)


def load(folder: Path) -> torch.nn.Module:
    return DecodingStep(folder / "torch")


def _last_step(module: DecodingStep, source: str, shapes: Shapes) -> dict[str, torch.Tensor]:
    """The inputs for each paragraph's last token, with the cache of the tokens before it."""
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    tokens = tokenizer(
        paragraphs(sample_count(shapes), MIN_WORDS),
        padding="max_length",
        truncation=True,
        max_length=shapes["attention_mask"][1],
        return_tensors="pt",
    )
    ids, mask = tokens["input_ids"], tokens["attention_mask"]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        _, *past = module(ids[:, :-1], mask[:, :-1], positions[:, :-1])
    return dict(zip(shapes, (ids[:, -1:], mask, positions[:, -1:], *past), strict=True))
