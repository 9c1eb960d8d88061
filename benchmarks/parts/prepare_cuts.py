"""Make the two models of the benchmark `cuts`, with their inputs.

Usage: python -m benchmarks prepare_cuts FOLDER
One is Piper's whole voice file. The other is DETR (Carion and others), with torchvision's NMS at
its end. It needs what `prepare_zoo` needs.
"""

import argparse
import json
import re
import shutil
from pathlib import Path

import numpy as np

SIDE = 320
SENTENCES, PICTURES = 4, 9


def prepare_voice(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    from benchmarks.zoo.trained.piper import SPEECH, VOICE, voice_inputs

    voice, config = (hf_hub_download("rhasspy/piper-voices", f) for f in (VOICE, f"{VOICE}.json"))
    (folder / "inputs").mkdir(parents=True)
    shutil.copyfile(voice, folder / "model.onnx")
    for number, phrase in enumerate(re.findall(r"\S.*?[.,]", SPEECH)[:SENTENCES]):
        arrays = voice_inputs(phrase, json.loads(Path(config).read_bytes()))
        np.savez(folder / "inputs" / f"{number}.npz", **arrays)


def prepare_detector(folder: Path) -> None:
    import torch
    from torchvision.ops import box_convert, nms
    from transformers import DetrForObjectDetection

    from benchmarks.zoo.pictures import save_photographs

    class Detector(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = DetrForObjectDetection.from_pretrained(
                "facebook/detr-resnet-50", attn_implementation="eager"
            )

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            found = self.network(images)
            scores, classes = found.logits[0].softmax(-1)[:, :-1].max(-1)
            boxes = box_convert(found.pred_boxes[0], "cxcywh", "xyxy") * SIDE
            rows = torch.cat([boxes, scores[:, None], classes[:, None].float()], 1)
            rows = rows[scores > 0.5]
            return rows[nms(rows[:, :4], rows[:, 4], 0.5)][None]

    folder.mkdir(parents=True)
    save_photographs(folder, PICTURES)
    torch.onnx.export(
        Detector().eval(),
        (torch.zeros(1, 3, SIDE, SIDE),),
        folder / "model.onnx",
        input_names=["images"],
        output_names=["detections"],
        dynamic_axes={"detections": {1: "found"}},
        opset_version=17,
        dynamo=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if not (voice := arguments.folder / "piper").exists():
        prepare_voice(voice)
    if not (detector := arguments.folder / "detector").exists():
        prepare_detector(detector)
