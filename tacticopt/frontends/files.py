"""An ONNX file as a model."""

import re
from collections.abc import Mapping
from typing import Any

from tacticopt.core.errors import InputError
from tacticopt.core.files import StrPath, existing_file, user_path
from tacticopt.core.hub_names import CONFIG_FILE, PREFIX
from tacticopt.core.records.progress import Progress
from tacticopt.frontends.model_file import ModelFile
from tacticopt.store.store import Store

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.onnx)")


def keep(
    model: StrPath, keywords: Mapping[str, Any], store: Store, progress: Progress
) -> ModelFile:
    if user_path(model).is_dir():
        raise InputError(
            f"{model} is a folder, not the model: it has no {CONFIG_FILE}.",
            "Give the ONNX file itself, or a folder that save_pretrained wrote.",
        )
    try:
        return ModelFile(existing_file(model, "model"))
    except InputError as error:
        if not (isinstance(model, str) and _HUB_ID.fullmatch(model)):
            raise
        cure = f"{error.cure} For a model on the Hugging Face Hub, write {PREFIX}{model}."
        raise InputError(error.cause, cure) from error
