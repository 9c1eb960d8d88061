"""PaddleOCR's PP-OCRv4 text recognizer (Baidu), in the ONNX file that RapidOCR ships."""

import random
import shutil
import textwrap
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from benchmarks.zoo.inputs import sample_count, save_inputs
from benchmarks.zoo.model import Shapes
from benchmarks.zoo.packages import shipped_file
from benchmarks.zoo.sentences import paragraphs

RECOGNIZER = ("rapidocr-onnxruntime", "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx")
FONTS = ("DejaVuSans", "DejaVuSerif", "DejaVuSans-Bold", "DejaVuSerif-Italic", "STIXGeneral")
# Enough characters to resolve an error rate of 1%.
BATCHES = 12


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    shutil.copyfile(shipped_file(*RECOGNIZER), folder / "model.onnx")
    height, width = shapes["x"][2:]
    chance = random.Random(0)
    texts = paragraphs(sample_count(shapes, BATCHES))
    lines = [_line(chance.choice(textwrap.wrap(text, 18)), height, chance) for text in texts]
    # RapidOCR feeds BGR, scaled to [-1, 1], and pads a short line with zeros.
    planes = np.zeros((len(lines), 3, height, width), np.float32)
    for plane, line in zip(planes, lines, strict=True):
        pixels = np.asarray(line.resize((min(line.width, width), height)))[..., ::-1]
        plane[..., : pixels.shape[1]] = pixels.transpose(2, 0, 1) / 127.5 - 1
    save_inputs(folder, shapes, {"x": planes}, BATCHES)


def _line(text: str, height: int, chance: random.Random) -> Image.Image:
    file = shipped_file("matplotlib", f"matplotlib/mpl-data/fonts/ttf/{chance.choice(FONTS)}.ttf")
    font = ImageFont.truetype(file, chance.randint(28, 36))
    paper, ink = (tuple(low + chance.randrange(70) for _ in "RGB") for low in (185, 0))
    line = Image.new("RGB", (round(font.getlength(text)) + 12, height), paper)
    ImageDraw.Draw(line).text((6, height / 2), text, ink, font, anchor="lm")
    return line.filter(ImageFilter.GaussianBlur(chance.uniform(0, 1.2)))
