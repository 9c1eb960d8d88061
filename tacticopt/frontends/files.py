"""An ONNX file as a model."""

from collections.abc import Mapping
from typing import Any

from tacticopt.core.errors import InputError
from tacticopt.core.files import StrPath, existing_file, user_path
from tacticopt.core.hub_names import CONFIG_FILE
from tacticopt.core.records.progress import Progress
from tacticopt.frontends.model_file import ModelFile
from tacticopt.store.store import Store


def keep(
    model: StrPath, keywords: Mapping[str, Any], store: Store, progress: Progress
) -> ModelFile:
    if user_path(model).is_dir():
        raise InputError(
            f"{model} is a folder, not the model: it has no {CONFIG_FILE}.",
            "Give the ONNX file itself, or a folder that save_pretrained wrote.",
        )
    return ModelFile(existing_file(model, "model"))
