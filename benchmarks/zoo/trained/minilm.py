"""The Sentence Transformers embedder all-MiniLM-L6-v2, in the ONNX file that Xenova publishes."""

import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, BertModel

from benchmarks.zoo.inputs import sample_count, save_inputs
from benchmarks.zoo.model import Shapes
from benchmarks.zoo.sentences import paragraphs

from .pretrained import load_network, save_network

# The ONNX file was exported from this repository.
TORCH_SOURCE = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


class Encoder(torch.nn.Module):
    def __init__(self, source: str | Path) -> None:
        super().__init__()
        self.network = load_network(BertModel, source, sizes=SIZES, add_pooling_layer=False)

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor
    ) -> tuple[torch.Tensor]:
        encoded = self.network(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids
        )
        return (encoded.last_hidden_state,)


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    shutil.copyfile(hf_hub_download(source, "onnx/model.onnx"), folder / "model.onnx")
    tokens = AutoTokenizer.from_pretrained(TORCH_SOURCE)(
        paragraphs(sample_count(shapes)),
        padding="max_length",
        truncation=True,
        max_length=shapes["input_ids"][1],
        return_tensors="pt",
    )
    save_inputs(folder, shapes, tokens)
    save_network(Encoder(TORCH_SOURCE).network, folder)


def load(folder: Path) -> torch.nn.Module:
    return Encoder(folder / "torch")
