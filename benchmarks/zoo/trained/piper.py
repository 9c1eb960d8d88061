"""The decoder of a Piper voice (Michael Hansen, Rhasspy), a HiFi-GAN trained on LJ Speech.

It is cut out of the published ONNX file, and its inputs are what the rest of that file makes.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from onnx.utils import Extractor
from safetensors.torch import load_file, save_file
from torch.nn.functional import leaky_relu

from benchmarks.zoo.inputs import sample_count, save_inputs
from benchmarks.zoo.model import WEIGHTS, Shapes

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
FIRST_NODE = "/dec/conv_pre/Conv"
# In the phonemes of eSpeak, which Piper reads.
# ruff: noqa: RUF001
SPEECH = (
    "ðə tɹˈeɪn lˈɛft ðə stˈeɪʃən ɐ fjˈuː mˈɪnɪts lˈeɪt, ænd nˈoʊbɑːdi sˈiːmd tə mˈaɪnd. "
    "ʃiː ˈoʊpənd ðə wˈɪndoʊ, lˈʊkt ˈaʊt æt ðə ɹˈɪvɚ, ænd bɪɡˈæn tə ɹˈiːd hɜː lˈɛtɚz. "
    "baɪ ðə tˈaɪm ðeɪ ɹˈiːtʃt ðə kˈoʊst, ðə ɹˈeɪn hæd stˈɑːpt ænd ðə skˈaɪ wʌz klˈɪɹ."
)


class ResidualBlock(torch.nn.Module):
    def __init__(self, width: int, kernel: int, dilations: tuple[int, ...]) -> None:
        super().__init__()
        self.convs = torch.nn.ModuleList(
            torch.nn.Conv1d(width, width, kernel, padding=kernel // 2 * each, dilation=each)
            for each in dilations
        )

    def forward(self, signal: torch.Tensor) -> torch.Tensor:
        for conv in self.convs:
            signal = signal + conv(leaky_relu(signal, 0.1))
        return signal


class Decoder(torch.nn.Module):
    """The same network in PyTorch, with the names that the ONNX file gives its weights."""

    def __init__(self) -> None:
        super().__init__()
        strides = {128: 8, 64: 8, 32: 4}
        dilations = {3: (1, 2), 5: (2, 6), 7: (3, 12)}
        self.conv_pre = torch.nn.Conv1d(192, 256, 7, padding=3)
        self.ups = torch.nn.ModuleList(
            torch.nn.ConvTranspose1d(2 * width, width, 2 * stride, stride, stride // 2)
            for width, stride in strides.items()
        )
        self.resblocks = torch.nn.ModuleList(
            ResidualBlock(width, *each) for width in strides for each in dilations.items()
        )
        self.conv_post = torch.nn.Conv1d(32, 1, 7, padding=3, bias=False)

    def forward(self, latents: torch.Tensor) -> tuple[torch.Tensor]:
        signal = self.conv_pre(latents)
        for stage, up in enumerate(self.ups):
            signal = up(leaky_relu(signal, 0.1))
            signal = sum(self.resblocks[3 * stage + each](signal) for each in range(3)) / 3
        return (self.conv_post(leaky_relu(signal)).tanh().unsqueeze(1),)


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    voice = onnx.load(hf_hub_download(source, VOICE))
    config = json.loads(Path(hf_hub_download(source, f"{VOICE}.json")).read_bytes())
    (_, channels, frames), count = shapes["latents"], sample_count(shapes)
    cut = next(node.input[0] for node in voice.graph.node if node.name == FIRST_NODE)
    for node in voice.graph.node:
        for names in (node.input, node.output):
            names[:] = ["latents" if name == cut else name for name in names]
    voice.graph.value_info.append(
        helper.make_tensor_value_info("latents", TensorProto.FLOAT, ["batch", channels, "frames"])
    )
    parts = Extractor(voice)
    front = parts.extract_model([each.name for each in voice.graph.input], ["latents"])
    latents = _speak(front, config)[..., : count * frames]
    save_inputs(folder, shapes, {"latents": np.concatenate(np.split(latents, count, axis=2))})
    decoder = parts.extract_model(["latents"], ["output"])
    onnx.save(decoder, folder / "model.onnx")

    weights = {
        each.name.removeprefix("dec."): torch.tensor(numpy_helper.to_array(each)).half()
        for each in decoder.graph.initializer
    }
    (folder / WEIGHTS).parent.mkdir()
    save_file(weights, folder / WEIGHTS)


def load(folder: Path) -> torch.nn.Module:
    decoder = Decoder()
    if (folder / WEIGHTS).exists():
        decoder.load_state_dict(load_file(folder / WEIGHTS))
    return decoder


def voice_inputs(speech: str, config: dict) -> dict[str, np.ndarray]:
    """Piper marks the start and the end, and pads between phonemes."""
    ids = [number for each in "_".join(f"^{speech}$") for number in config["phoneme_id_map"][each]]
    scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    return {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.array(scales, np.float32),
    }


def _speak(front: onnx.ModelProto, config: dict) -> np.ndarray:
    onnxruntime.set_seed(0)
    feed = voice_inputs(SPEECH, config)
    return onnxruntime.InferenceSession(front.SerializeToString()).run(None, feed)[0]
