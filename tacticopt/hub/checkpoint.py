"""A pretrained model's files at one revision: from the Hub, its cache, or the user's folder."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tacticopt.core import hub_names
from tacticopt.core.errors import InputError, MachineError
from tacticopt.core.extras import import_extra
from tacticopt.core.files import StrPath, path_from
from tacticopt.core.hub_names import CONFIG_FILE, PICKLED_WEIGHTS, SAFE_WEIGHTS, HubName
from tacticopt.data.reading import read_json

TRUST = "If you trust its publisher, add --trust-remote-code."
# What repositories keep beside the model.
_OTHER_FOLDERS = ("onnx/*", "openvino/*", "coreml/*", "checkpoint*/*", "eval/*", "runs/*")
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Checkpoint:
    # As the user gave it.
    label: str
    # A repository with its commit, or a folder's name with a hash of its small files.
    pinned: HubName
    is_trusted: bool = False
    # The user's own folder.
    saved: Path | None = None
    # Where its small files are, if they have been fetched.
    fetched: Path | None = None

    @property
    def name(self) -> str:
        return self.pinned.place.rpartition("/")[2]

    @cached_property
    def source(self) -> str:
        """What its export is known by. A folder may move, and is known by its content."""
        return hub_names.folder_revision(self.saved, True) if self.saved else str(self.pinned)

    @cached_property
    def folder(self) -> Path:
        """It may lack the weights."""
        return self.saved or self.fetched or _download(self.pinned, hub_names.SMALL_FILES)

    def with_weights(self) -> Path:
        """Pickled weights can run code as they load, so they need the user's trust."""
        for pattern in (SAFE_WEIGHTS, PICKLED_WEIGHTS) if self.is_trusted else (SAFE_WEIGHTS,):
            if not self.saved:
                _download(self.pinned, self._wanted(pattern))
            if self._is_safe():
                break
        pickles = hub_names.files_in(self.folder, PICKLED_WEIGHTS)
        if self._is_safe() or (self.is_trusted and (pickles or self._named)):
            return self.folder
        raise InputError(
            f"{self.label} lacks weights in safetensors, and a pickle can run code as it loads.",
            f"Save the model with save_pretrained. Or, for a pytorch_model.bin: {TRUST}",
        )

    def json(self, name: str) -> Any:
        """A file's content, or nothing if the model has no such file."""
        if not (path := self.folder / name).is_file():
            return {}
        try:
            content = read_json(path)
            if not isinstance(content, list if name == "modules.json" else dict):
                raise ValueError("it has the wrong form")
        except ValueError as error:
            cure = "Save or download the model again."
            raise InputError(f"{name} of {self.label} is damaged: {error}.", cure) from error
        return content

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(self.json(CONFIG_FILE))

    @cached_property
    def _named(self) -> list[Path]:
        return hub_names.named_weights(self.folder)

    def _wanted(self, pattern: str) -> list[str]:
        """The weights to fetch. To the Hub, a `*` stands for folders too."""
        modules = [each / f"*{pattern}" for each in hub_names.module_folders(self.folder)]
        named = [each for each in self._named if self.is_trusted or each.suffix == ".safetensors"]
        return [pattern, *(each.relative_to(self.folder).as_posix() for each in modules + named)]

    def _is_safe(self) -> bool:
        """Whether every part that has weights has them in safetensors."""
        safe = {path.parent for path in hub_names.files_in(self.folder, SAFE_WEIGHTS)}
        pickled = {path.parent for path in hub_names.files_in(self.folder, PICKLED_WEIGHTS)}
        modules = (each for each in self.json("modules.json") if "Dense" in str(each))
        dense = {self.folder / str(each.get("path")) for each in modules}
        if self._named:
            if any(each.suffix != ".safetensors" for each in self._named):
                return False
            safe.add(self.folder)
        return {self.folder, *pickled, *dense} <= safe


def open_checkpoint(given: StrPath, is_trusted: bool = False) -> Checkpoint:
    """A branch or a tag is looked up on the Hub, or in its cache if the Hub cannot be reached."""
    label = os.fspath(given).strip()
    name = HubName.of(label)
    if hub_names.is_hub_name(given) and not name.is_folder:
        if _COMMIT.fullmatch(name.revision):
            return Checkpoint(label, name, is_trusted)
        # A snapshot's folder is named after its commit.
        fetched = _download(name, hub_names.SMALL_FILES)
        return Checkpoint(label, HubName(name.place, fetched.name), is_trusted, fetched=fetched)
    folder = hub_names.saved_folder(given) or path_from(Path(), name.place).resolve()
    if not folder.is_dir():
        raise InputError(f"There is no saved model at {name.place}.", "Check the path.")
    pinned = HubName(f"./{folder.name}".replace("@", "-"), hub_names.folder_revision(folder, False))
    if name.revision not in ("", pinned.revision) and not hub_names.saved_folder(given):
        raise InputError(
            f"{name.place} has changed since it was {label}.",
            f"To take it as it is, give --preprocess {HubName(name.place)}.",
        )
    return Checkpoint(label, pinned, is_trusted, folder)


def _download(name: HubName, patterns: Sequence[str]) -> Path:
    hub = import_extra("huggingface_hub")
    from huggingface_hub import errors, utils

    class Silent(utils.tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    try:
        folder = hub.snapshot_download(
            name.place,
            revision=name.revision or None,
            allow_patterns=list(patterns),
            ignore_patterns=list(_OTHER_FOLDERS),
            # Its bars would tear the search's own status line.
            tqdm_class=Silent,
        )
    except errors.HFValidationError as error:
        raise InputError(
            f"{name} is not a model's id.",
            "Write it like hf:microsoft/resnet-50, with @REVISION after it if you want one. "
            "A folder is written like hf:./saved.",
        ) from error
    except errors.RevisionNotFoundError as error:
        cure = "Give a branch, a tag or a commit from the model's page."
        raise InputError(f"{name.place} has no revision {name.revision!r}.", cure) from error
    except (errors.RepositoryNotFoundError, errors.DisabledRepoError) as error:
        raise InputError(
            f"The Hugging Face Hub has no model {name.place} that you may read.",
            "Check the id. For a private or gated model, run `hf auth login` or set HF_TOKEN.",
        ) from error
    except Exception as error:
        # Its HTTP library's errors have no common base with the disk's.
        raise MachineError(
            f"{name} is not in the Hugging Face cache, and cannot be fetched: "
            f"{first_line(error.__cause__ or error)}",
            "Check the name, the network and HF_HUB_OFFLINE. Or give the folder of a saved copy.",
        ) from error
    return Path(folder)


def first_line(error: BaseException) -> str:
    return next(filter(None, map(str.strip, str(error).splitlines())), type(error).__name__)[:400]
