"""The benchmark's models, each with the shapes at which it is run.

This registry needs only the standard library. A model's own file, and PyTorch with it, is
imported when the model is prepared or loaded.
"""

from collections.abc import Iterable

from .model import GROUPS, NEWCOMERS, Model, define
from .wide import wide_models

__all__ = ["MODELS", "Model", "select"]

_EXPORT = ("torch", "onnx", "safetensors")
_PHOTOGRAPHS = ("pillow", "torchvision", "scikit-image", "scikit-learn", "matplotlib")
_TOKENS = "input_ids:32x128,attention_mask:32x128"
_CACHE = ",".join(
    f"past_key_values.{layer}.{part}:8x12x127x64" for layer in range(6) for part in ("key", "value")
)
_FASHION = {
    "fashion": "timm/resnet50.a1_in1k",
    "fashion18": "timm/resnet18.a1_in1k",
    "fashion-mobile": "timm/mobilenetv2_100.ra_in1k",
}
_IMAGENET = {
    "efficientnet": "timm/efficientnet_b0.ra_in1k",
    "convnext": "timm/convnext_tiny.fb_in1k",
}

MODELS: dict[str, Model] = {
    model.name: model
    for model in (
        define(
            "resnet18",
            source="timm/resnet18.a1_in1k",
            shapes="input:8x3x224x224",
            packages=(*_EXPORT, *_PHOTOGRAPHS, "timm"),
            module="resnet",
            group=None,
        ),
        define(
            "resnet50",
            source="timm/resnet50.a1_in1k",
            shapes="input:32x3x224x224",
            packages=(*_EXPORT, *_PHOTOGRAPHS, "timm"),
            module="resnet",
        ),
        *(
            define(
                name,
                source=source,
                shapes="input:32x3x224x224",
                packages=(*_EXPORT, *_PHOTOGRAPHS, "timm"),
                options=("--preprocess", "imagenet", "--gate", "top1", "--tolerance", "1%"),
                module="fashion",
                group=None,
                in_torch=False,
            )
            for name, source in _FASHION.items()
        ),
        define(
            "dinov2",
            source="facebook/dinov2-small",
            shapes="pixel_values:8x3x224x224",
            packages=(*_EXPORT, *_PHOTOGRAPHS, "transformers"),
        ),
        define(
            "vit",
            source="google/vit-base-patch16-224",
            shapes="pixel_values:8x3x224x224",
            packages=(*_EXPORT, *_PHOTOGRAPHS, "transformers", "onnxscript"),
        ),
        define(
            "minilm",
            source="Xenova/all-MiniLM-L6-v2",
            shapes=f"{_TOKENS},token_type_ids:32x128",
            packages=("torch", "transformers"),
        ),
        define(
            "distilbert",
            source="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            shapes=_TOKENS,
            packages=(*_EXPORT, "transformers"),
        ),
        define(
            "detr",
            source="facebook/detr-resnet-50",
            shapes="pixel_values:1x3x800x800",
            packages=(*_EXPORT, *_PHOTOGRAPHS, "transformers", "timm"),
            options=("--preprocess", "imagenet"),
            group=None,
        ),
        define(
            "ppocr",
            source="PaddleOCR's PP-OCRv4 detector, from rapidocr-onnxruntime",
            shapes="x:1x3x736x960",
            packages=("numpy", "pillow", "scikit-image"),
            data_packages=("rapidocr-onnxruntime",),
            in_torch=False,
        ),
        define(
            "ppocr-rec",
            source="PaddleOCR's PP-OCRv4 recognizer, from rapidocr-onnxruntime",
            shapes="x:16x3x48x320",
            packages=("numpy", "pillow", "matplotlib"),
            data_packages=("rapidocr-onnxruntime",),
            module="ppocr_recognizer",
            group=NEWCOMERS,
            in_torch=False,
        ),
        define(
            "whisper",
            source="openai/whisper-tiny",
            shapes="input_features:4x80x3000",
            packages=(*_EXPORT, "transformers", "onnxscript"),
            data_packages=("pyannote.audio",),
        ),
        define(
            "distilgpt2",
            source="distilbert/distilgpt2",
            shapes=f"input_ids:8x1,attention_mask:8x128,position_ids:8x1,{_CACHE}",
            packages=(*_EXPORT, "transformers"),
        ),
        define(
            "wav2vec2",
            source="facebook/wav2vec2-base-960h",
            shapes="input_values:2x160000",
            packages=(*_EXPORT, "transformers"),
            data_packages=("pyannote.audio",),
            group=NEWCOMERS,
        ),
        define(
            "piper",
            source="rhasspy/piper-voices",
            shapes="latents:1x192x400",
            packages=(*_EXPORT, "onnxruntime", "huggingface_hub"),
            group=NEWCOMERS,
        ),
        *(
            define(
                name,
                source=source,
                shapes="input:16x3x224x224",
                packages=(*_EXPORT, *_PHOTOGRAPHS, "timm"),
                options=("--preprocess", "imagenet"),
                module="imagenet",
                group=NEWCOMERS,
            )
            for name, source in _IMAGENET.items()
        ),
        define(
            "cross-encoder",
            source="cross-encoder/ms-marco-MiniLM-L6-v2",
            shapes=f"{_TOKENS},token_type_ids:32x128",
            packages=(*_EXPORT, "transformers"),
            module="cross_encoder",
            group=NEWCOMERS,
        ),
        *wide_models(),
    )
}


def select(words: Iterable[str]) -> list[Model]:
    """The models that these names and groups stand for, each once and in the order given."""
    chosen = {}
    for word in words:
        found = {name: each for name, each in MODELS.items() if word in (name, each.group)}
        if not found:
            raise ValueError(
                f"No model or group is named {word}. The groups are {', '.join(GROUPS)}, "
                f"and the models {', '.join(MODELS)}."
            )
        chosen |= found
    return list(chosen.values())
