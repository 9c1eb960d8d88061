"""The wav2vec 2.0 speech recognizer (Baevski and others, Facebook AI), tuned on LibriSpeech."""

from pathlib import Path

import torch
from transformers import AutoFeatureExtractor, Wav2Vec2ForCTC

from benchmarks.zoo.export import export_torchscript
from benchmarks.zoo.inputs import sample_count, save_inputs
from benchmarks.zoo.model import Shapes
from benchmarks.zoo.speech import clips

from .pretrained import UNMASKED_SDPA, load_network, save_network


class Recognizer(torch.nn.Module):
    def __init__(self, source: str | Path, attention: str = "sdpa") -> None:
        super().__init__()
        self.network = load_network(Wav2Vec2ForCTC, source, attention)

    def forward(self, input_values: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.network(input_values).logits,)


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    # The recording begins with silence, and the last clip would be too short.
    signals, rate = clips(sample_count(shapes) + 2)
    cut = [signal[: shapes["input_values"][1]] for signal in signals[1:-1]]
    values = AutoFeatureExtractor.from_pretrained(source)(
        cut, sampling_rate=rate, return_tensors="pt"
    )
    module = Recognizer(source)
    export_torchscript(module, folder, save_inputs(folder, shapes, values), ["logits"])
    save_network(module.network, folder)


def load(folder: Path) -> torch.nn.Module:
    return Recognizer(folder / "torch", UNMASKED_SDPA)
