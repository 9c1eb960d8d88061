"""The encoder of the Whisper speech recognizer (Radford and others, OpenAI)."""

from pathlib import Path

import torch
from transformers import AutoFeatureExtractor, WhisperModel
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from benchmarks.zoo.export import export_dynamo
from benchmarks.zoo.inputs import sample_count, save_inputs
from benchmarks.zoo.model import Shapes
from benchmarks.zoo.speech import clips

from .pretrained import load_network, save_network


class Encoder(torch.nn.Module):
    def __init__(self, network: WhisperEncoder) -> None:
        super().__init__()
        self.network = network

    def forward(self, input_features: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.network(input_features).last_hidden_state,)


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    signals, rate = clips(sample_count(shapes))
    extractor = AutoFeatureExtractor.from_pretrained(source)
    batch = save_inputs(folder, shapes, extractor(signals, sampling_rate=rate, return_tensors="pt"))
    network = load_network(WhisperModel, source).encoder
    export_dynamo(Encoder(network), folder, batch, ["last_hidden_state"])
    save_network(network, folder)


def load(folder: Path) -> torch.nn.Module:
    return Encoder(load_network(WhisperEncoder, folder / "torch"))
