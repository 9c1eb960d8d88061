"""DistilBERT (Sanh and others, Hugging Face), tuned on the Stanford Sentiment Treebank."""

from pathlib import Path

import torch
from transformers import AutoTokenizer, DistilBertForSequenceClassification

from benchmarks.zoo.export import export_torchscript
from benchmarks.zoo.inputs import sample_count, save_inputs
from benchmarks.zoo.model import Shapes
from benchmarks.zoo.sentences import paragraphs

from .pretrained import load_network, save_network


class Classifier(torch.nn.Module):
    def __init__(self, source: str | Path) -> None:
        super().__init__()
        self.network = load_network(DistilBertForSequenceClassification, source)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.network(input_ids=input_ids, attention_mask=attention_mask).logits,)


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    tokens = AutoTokenizer.from_pretrained(source)(
        paragraphs(sample_count(shapes)),
        padding="max_length",
        truncation=True,
        max_length=shapes["input_ids"][1],
        return_tensors="pt",
    )
    module = Classifier(source)
    axes = {name: {0: "batch", 1: "sequence"} for name in shapes}
    export_torchscript(module, folder, save_inputs(folder, shapes, tokens), ["logits"], axes)
    save_network(module.network, folder)


def load(folder: Path) -> torch.nn.Module:
    return Classifier(folder / "torch")
