"""Exports to a Triton model repository: a new version folder, a plan per compute capability."""

import hashlib
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from tacticopt.backends.stored import needed_plugins
from tacticopt.core.drafts import draft_in
from tacticopt.core.errors import InputError
from tacticopt.core.files import write_atomically
from tacticopt.core.serving import ServingPlan
from tacticopt.deploy.triton_config import TritonConfig
from tacticopt.store.entry import Entry
from tacticopt.store.plans import read_plan

_CONFIG_FILE = "config.pbtxt"
_PROPOSED_FILE = "config.proposed.pbtxt"
_WARMUP_FOLDER = "warmup"
_COMMENT = re.compile(r"(?m)#.*$")
_FILE = r'"([\w][\w.-]*)"'


def export_triton(
    entries: Sequence[Entry], repository: Path, name: str, notify: Callable[[str], None]
) -> list[Path]:
    """Add a model version. A user's config is kept, and the engines take its file names."""
    entries = servable(entries, notify)
    folder = repository / name
    existing = folder / _CONFIG_FILE
    old = existing.read_text(encoding="utf-8", errors="replace") if existing.exists() else None
    capabilities = [entry.record.target.compute_capability or "" for entry in entries]
    plans = _file_names(capabilities, old)
    for entry in entries:
        entry.verify_engine()
    serving_plan = _common_plan(entries, notify)
    configs = [TritonConfig(entry, name, plans, serving_plan) for entry in entries]
    scalings = [entry.record.request.input_types for entry in entries]
    if len({each.settings for each in configs}) > 1 or any(s != scalings[0] for s in scalings):
        raise InputError(
            f"The entries of {name} differ in their inputs, shapes, profiles or CUDA graph, and "
            "Triton takes one configuration for all GPUs.",
            "Export each entry's folder to a repository of its own, or search with --set to make "
            "them alike.",
        )
    config = _signed(configs[0].text)
    is_users = old is not None and old != _signed(old.partition("\n")[2])

    folder.mkdir(parents=True, exist_ok=True)
    draft = draft_in(folder)
    draft.mkdir()
    try:
        for entry, plan in zip(entries, plans.values(), strict=True):
            for file in entry.engine_files:
                own = plan if file == entry.record.engine_file else file
                shutil.copyfile(entry.folder / file, draft / own)
        # The config first: Triton may be polling, and loads a version as soon as it sees one.
        contents = {
            folder / _WARMUP_FOLDER / n: data for n, data in configs[0].warmup_files.items()
        }
        if old != config:
            contents[folder / _PROPOSED_FILE if is_users else existing] = config.encode()
        for path, data in contents.items():
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, data)
        numbers = [int(path.name) for path in folder.iterdir() if path.name.isdecimal()]
        version = draft.rename(folder / str(max(numbers, default=0) + 1))
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if is_users:
        settings = "the serving plan's settings" if serving_plan else "the settings as timed"
        notify(f"{existing} is left as it is. {_PROPOSED_FILE} has {settings}.")
        for conflict in _conflicts(old or "", config):
            notify(f"Triton will not load version {version.name} until it is mended: {conflict}")
    elif old not in (None, config):
        notify(f"{existing} is replaced, as it was an earlier export's and had no edits.")
    for notice in dict.fromkeys(notice for each in configs for notice in each.notices()):
        notify(notice)
    if plugins := needed_plugins(entries[0].record):
        notify(f"Triton must load the plugins too: {', '.join(plugins)}")
    return [*contents, *sorted(version.iterdir())]


def _signed(config: str) -> str:
    """The config under a checksum, by which a later export knows that nobody has edited it."""
    checksum = hashlib.sha256(config.encode()).hexdigest()[:16]
    return f"# tacticopt export replaces this file, unless it is edited. {checksum}\n{config}"


def _conflicts(theirs: str, ours: str) -> list[str]:
    """Where a user's config gives one of the engine's tensors another type."""
    declared, needed = _data_types(theirs), _data_types(ours)
    return [
        f"{_CONFIG_FILE} declares {name} as {declared[name]}, and the engine has {data_type}."
        for name, data_type in needed.items()
        if declared.get(name, data_type) != data_type
    ]


def _data_types(config: str) -> dict[str, str]:
    """Each input's and output's type, by its quoted name."""
    fields = re.split(r"[{}]", _COMMENT.sub("", config))
    return {
        name[1]: data_type[0]
        for each in fields
        if (name := re.search(r'\bname\s*:\s*("[^"]*")', each))
        and (data_type := re.search(r"\bTYPE_\w+", each))
    }


def _common_plan(entries: Sequence[Entry], notify: Callable[[str], None]) -> ServingPlan | None:
    """Triton takes one configuration for all GPUs, and the slowest has the least room."""
    planned = [(plan, entry) for entry in entries if (plan := read_plan(entry.folder))]
    if not planned:
        return None
    plan, entry = min(planned, key=lambda pair: pair[0].rate_per_s)
    if len(planned) < len(entries) or any(other.config != plan.config for other, _ in planned):
        device = entry.record.target.device
        notify(f"Every GPU gets the serving plan of the {device}, which was confirmed only there.")
    return plan


def servable(entries: Sequence[Entry], notify: Callable[[str], None]) -> list[Entry]:
    """The newest entry for each compute capability, within one TensorRT version and model."""
    usable = [entry for entry in entries if entry.record.target.backend != "tensorrt-rtx"]
    if not usable:
        raise InputError(
            "Triton's TensorRT back end cannot load TensorRT-RTX engines.",
            "Search with --backend tensorrt, in the version that your Triton image has.",
        )
    usable.sort(key=lambda e: (e.record.target.backend != "cpu", e.record.created), reverse=True)
    chosen: dict[str | None, Entry] = {}
    for entry in usable:
        if _server_of(entry) == _server_of(usable[0]):
            chosen.setdefault(entry.record.target.compute_capability, entry)
    for entry in entries:
        if not any(entry is other for other in chosen.values()):
            notify(f"Left out, as the same server cannot hold it: {entry.folder}")
    return [chosen[capability] for capability in sorted(chosen, key=str)]


def _server_of(entry: Entry) -> tuple[str, ...]:
    target = entry.record.target
    return target.backend, target.version, target.os, target.architecture, entry.record.model.sha256


def _file_names(capabilities: Sequence[str], config: str | None) -> dict[str, str]:
    """The plan's file name for each compute capability.

    The CPU's capability is the empty string.
    """
    default = "model.plan" if capabilities[0] else "model.onnx"
    if config is None:
        return {
            c: f"model-sm{re.sub(r'[^0-9]', '', c)}.plan" if c else default for c in capabilities
        }
    text = _COMMENT.sub("", config)
    mapped = dict(re.findall(rf'key\s*:\s*"(\d+\.\d+)"[\s,;]*value\s*:\s*{_FILE}', text))
    default = next(iter(re.findall(rf"default_model_filename\s*:\s*{_FILE}", text)), default)
    plans = {capability: mapped.get(capability, default) for capability in capabilities}
    # Triton serves the newest version, and would fail on a GPU that it has no plan for.
    if not mapped.keys() <= plans.keys() or len(set(plans.values())) < len(plans):
        raise InputError(
            f"The existing {_CONFIG_FILE} has plans for {', '.join(mapped) or 'one kind of GPU'}, "
            f"and the entries are for {', '.join(capabilities) or 'the processor'}.",
            "Mend its cc_model_filenames, or move it away so that a new one is written.",
        )
    return plans
