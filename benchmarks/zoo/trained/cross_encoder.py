"""A Sentence Transformers cross-encoder, trained on MS MARCO to score a passage for a query."""

from pathlib import Path

import torch
from transformers import AutoTokenizer, BertForSequenceClassification

from benchmarks.zoo.export import export_torchscript
from benchmarks.zoo.inputs import sample_count, save_inputs
from benchmarks.zoo.model import Shapes
from benchmarks.zoo.sentences import paragraphs

from .minilm import SIZES
from .pretrained import load_network, save_network

QUERY_WORDS = 7


class Scorer(torch.nn.Module):
    def __init__(self, source: str | Path) -> None:
        super().__init__()
        sizes = {**SIZES, "num_labels": 1}
        self.network = load_network(BertForSequenceClassification, source, sizes=sizes)

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor
    ) -> tuple[torch.Tensor]:
        scored = self.network(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids
        )
        return (scored.logits,)


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    passages = paragraphs(sample_count(shapes))
    # Two passages share the first one's opening words as their query, so half are relevant.
    queries = [" ".join(each.split()[:QUERY_WORDS]) for each in passages[::2] for _ in range(2)]
    tokens = AutoTokenizer.from_pretrained(source)(
        queries,
        passages,
        padding="max_length",
        truncation=True,
        max_length=shapes["input_ids"][1],
        return_tensors="pt",
    )
    module = Scorer(source)
    axes = {name: {0: "batch", 1: "sequence"} for name in shapes}
    export_torchscript(module, folder, save_inputs(folder, shapes, tokens), ["logits"], axes)
    save_network(module.network, folder)


def load(folder: Path) -> torch.nn.Module:
    return Scorer(folder / "torch")
