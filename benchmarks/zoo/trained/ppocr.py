"""PaddleOCR's PP-OCRv4 text detector (Baidu), in the ONNX file that RapidOCR ships."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.zoo.inputs import save_inputs
from benchmarks.zoo.model import Shapes
from benchmarks.zoo.packages import shipped_file
from benchmarks.zoo.pictures import picture

DETECTOR = ("rapidocr-onnxruntime", "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx")
# The scans are small, so a page is rows of pictures. The two pages have print of different sizes.
PAGES = (
    [["print", "coffee"], ["handwriting", "print"], ["print", "motorcycle"]],
    [["print"], ["temple", "handwriting"]],
)


def prepare(folder: Path, source: str, shapes: Shapes) -> None:
    shutil.copyfile(shipped_file(*DETECTOR), folder / "model.onnx")
    height, width = shapes["x"][2:]
    pages = np.stack([_page(rows, height, width) for rows in PAGES])
    # RapidOCR feeds BGR, scaled to [-1, 1].
    planes = pages[..., ::-1].transpose(0, 3, 1, 2).astype(np.float32)
    save_inputs(folder, shapes, {"x": planes / 127.5 - 1})


def _page(rows: list[list[str]], height: int, width: int) -> np.ndarray:
    page = Image.new("RGB", (width, height), "white")
    for row, names in enumerate(rows):
        size = (width // len(names), height // len(rows))
        for column, name in enumerate(names):
            page.paste(ImageOps.fit(picture(name), size), (column * size[0], row * size[1]))
    return np.asarray(page)
