"""Exports to a Triton model repository: a new version folder, a plan per compute capability."""

import hashlib
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tacticopt.backends.stored import needed_plugins
from tacticopt.core.drafts import draft_in
from tacticopt.core.errors import InputError
from tacticopt.core.files import write_atomically
from tacticopt.core.records.serving import ServingPlan
from tacticopt.core.records.tensors import Arrays
from tacticopt.export.pbtxt import Message, parse
from tacticopt.export.triton_config import TritonConfig
from tacticopt.export.triton_conflicts import Conflicts
from tacticopt.export.triton_warmup import needs_example, warmup_file_name
from tacticopt.store.entry import Entry
from tacticopt.store.originals_part import originals_of
from tacticopt.store.plans import read_plan

_CONFIG_FILE = "config.pbtxt"
_PROPOSED_FILE = "config.proposed.pbtxt"
_WARMUP_FOLDER = "warmup"
_PLAIN_NAME = re.compile(r"\w[\w .+-]*")
_START_AFRESH = "or move it away so that a new one is written."


def export_triton(
    entries: Sequence[Entry],
    repository: Path,
    name: str,
    notify: Callable[[str], None],
    examples_of: Callable[[Entry], Sequence[Arrays]] = Entry.made_up_inputs,
) -> list[Path]:
    """Add a model version. A user's config is kept, and the engines take its file names.

    `examples_of` gives the input sets from which the warm-up takes its integers.
    """
    entries = servable(entries, notify)
    folder = repository / name
    existing = folder / _CONFIG_FILE
    old = existing.read_text(encoding="utf-8", errors="replace") if existing.exists() else None
    capabilities = [entry.record.target.compute_capability or "" for entry in entries]
    with _reading(existing):
        theirs = None if old is None else parse(old)
    plans = _file_names(capabilities, theirs)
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
    is_users = old is not None and old != _signed(old.partition("\n")[2])
    if theirs and is_users:
        _check_serves(existing, theirs, configs)
    needs_examples = any(map(needs_example, configs[0].inputs))
    examples = examples_of(entries[0]) if needs_examples else []
    text, warmup_files = configs[0].with_warmup(examples)
    config = _signed(text)
    contents = {folder / _WARMUP_FOLDER / file: data for file, data in warmup_files.items()}
    if old != config:
        contents[folder / _PROPOSED_FILE if is_users else existing] = config.encode()
    originals = originals_of(entries)
    for path in contents:
        originals.check(path)

    folder.mkdir(parents=True, exist_ok=True)
    draft = draft_in(folder)
    draft.mkdir()
    try:
        for entry, plan in zip(entries, plans.values(), strict=True):
            for file in entry.engine_files:
                own = plan if file == entry.record.engine_file else file
                shutil.copyfile(entry.folder / file, draft / own)
        # The config first: Triton may be polling, and loads a version as soon as it sees one.
        for path, data in contents.items():
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, data)
        numbers = [int(path.name) for path in folder.iterdir() if path.name.isdecimal()]
        version = draft.rename(folder / str(max(numbers, default=0) + 1))
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _remove_unread_warmups(folder / _WARMUP_FOLDER, config + (old or "") * is_users)
    if needs_examples and not examples:
        notify(
            "The configuration has no warm-up, as no made-up inputs are known to run. "
            "To warm up on real inputs, add --with-inputs."
        )
    if is_users:
        settings = "the serving plan's settings" if serving_plan else "the settings as timed"
        notify(f"{existing} is left as it is. {_PROPOSED_FILE} has {settings}.")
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


@contextmanager
def _reading(config: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(
            f"{config} cannot be read: {error}.", f"Mend it, {_START_AFRESH}"
        ) from error


def _check_serves(path: Path, theirs: Message, configs: Sequence[TritonConfig]) -> None:
    warmups = path.with_name(_WARMUP_FOLDER)
    with _reading(path):
        found = dict.fromkeys(c for ours in configs for c in Conflicts(theirs, ours, warmups))
    if found:
        raise InputError(
            "\n  ".join([f"{path} has your edits, and cannot serve this engine:", *found]),
            f"Mend it, {_START_AFRESH} An export to an empty folder shows one that fits.",
        )


def _remove_unread_warmups(folder: Path, configs: str) -> None:
    """An earlier export's files, each named by its content, may hold real inputs."""
    for file in folder.glob("*.bin"):
        if file.name not in configs and file.name == warmup_file_name(file.read_bytes()):
            file.unlink()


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


def _file_names(capabilities: Sequence[str], config: Message | None) -> dict[str, str]:
    """The plan's file name for each compute capability.

    The CPU's capability is the empty string.
    """
    default = "model.plan" if capabilities[0] else "model.onnx"
    if config is None:
        return {
            c: f"model-sm{re.sub(r'[^0-9]', '', c)}.plan" if c else default for c in capabilities
        }
    mapped = {
        each.text("key"): each.text("value") for each in config.messages("cc_model_filenames")
    }
    default = config.text("default_model_filename") or default
    plans = {capability: mapped.get(capability, default) for capability in capabilities}
    if odd := [file for file in plans.values() if not _PLAIN_NAME.fullmatch(file)]:
        raise InputError(
            f"The existing {_CONFIG_FILE} names the file {odd[0]!r}, which is no plain name.",
            f"Mend it, {_START_AFRESH}",
        )
    # Triton serves the newest version, and would fail on a GPU that it has no plan for.
    if not mapped.keys() <= plans.keys() or len(set(plans.values())) < len(plans):
        raise InputError(
            f"The existing {_CONFIG_FILE} has plans for {', '.join(mapped) or 'one kind of GPU'}, "
            f"and the entries are for {', '.join(capabilities) or 'the processor'}.",
            f"Mend its cc_model_filenames, {_START_AFRESH}",
        )
    return plans
