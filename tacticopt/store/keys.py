"""The key of an entry, and how it is spelled in a folder's name."""

from dataclasses import dataclass
from pathlib import Path

from tacticopt.core.records.request import Request, Target
from tacticopt.core.records.tensors import ModelInfo
from tacticopt.core.serial import digest
from tacticopt.core.text_part import slug

_MODEL_DIGITS = 8
_KEY_DIGITS = 12


@dataclass(frozen=True)
class Key:
    model: ModelInfo
    request: Request
    target: Target

    @property
    def id(self) -> str:
        """The key's id. The ONNX file's hash leads, so a model's entries are found without onnx."""
        whole = digest([self.model.sha256, self.request.canonical(), self.target.canonical()])
        return f"{model_tag(self.model.file_sha256)}-{whole[:_KEY_DIGITS]}"

    @property
    def folder_name(self) -> str:
        """The id after a readable label. The same model under another name shares the key."""
        return f"{label(self.model.file_name)}-{self.id}"


def label(file_name: str) -> str:
    return slug(Path(file_name).stem)


def model_tag(file_sha256: str) -> str:
    return file_sha256[:_MODEL_DIGITS]


def target_tag(target: Target) -> str:
    return digest(target.canonical())[:_KEY_DIGITS]


def id_in(folder_name: str) -> str:
    return folder_name[-(_MODEL_DIGITS + 1 + _KEY_DIGITS) :]


def folder_pattern(tag: str = "?" * _MODEL_DIGITS, name: str = "*") -> str:
    return f"{name}-{tag}-{'?' * _KEY_DIGITS}"
