"""Exports to a Triton model repository: a new version folder, a plan per compute capability.

A configuration that a user wrote or edited is checked for what would keep Triton from serving it.
"""

import hashlib
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tacticopt.backends.matching import needed_plugins
from tacticopt.core.errors import InputError
from tacticopt.core.files import draft_in, write_atomically
from tacticopt.core.records.serving import ServingPlan
from tacticopt.core.records.tensors import Arrays, Shape
from tacticopt.export.pbtxt import Message, parse
from tacticopt.export.triton_config import Port, TritonConfig, needs_example, warmup_file_name
from tacticopt.store.entry import Entry, read_plan
from tacticopt.store.originals import originals_of

_CONFIG_FILE = "config.pbtxt"
_PROPOSED_FILE = "config.proposed.pbtxt"
_WARMUP_FOLDER = "warmup"
_PLAIN_NAME = re.compile(r"\w[\w .+-]*")
_START_AFRESH = "or move it away so that a new one is written."

_BACKENDS = {"tensorrt_plan": "tensorrt", "onnxruntime_onnx": "onnxruntime"}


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


class Conflicts:
    def __init__(self, theirs: Message, ours: TritonConfig, warmup_folder: Path) -> None:
        self._theirs, self._ours, self._warmup_folder = theirs, ours, warmup_folder
        self._batch = theirs.number("max_batch_size")
        self._is_gpu = ours.platform == "tensorrt_plan"

    def __iter__(self) -> Iterator[str]:
        yield from self._of_back_end()
        yield from self._of_batching()
        yield from self._of_tensors("input", self._ours.inputs)
        yield from self._of_tensors("output", self._ours.outputs)
        yield from self._of_profiles()
        for sample in self._theirs.messages("model_warmup"):
            yield from (f"Its warm-up {fault}." for fault in self._of_warmup(sample))

    def _of_back_end(self) -> Iterator[str]:
        ours = self._ours
        needed = {"name": ours.name, "platform": ours.platform, "backend": _BACKENDS[ours.platform]}
        for field, value in needed.items():
            if (given := self._theirs.text(field)) not in ("", value):
                yield f"Its {field} is {given!r}, and must be {value!r}."
        kinds = (group.text("kind") for group in self._theirs.messages("instance_group"))
        if self._is_gpu and "KIND_CPU" in kinds:
            yield "It has instances of KIND_CPU, and a plan needs a GPU."

    def _of_batching(self) -> Iterator[str]:
        ours, theirs = self._ours, self._theirs
        # Batches of one request join nothing, so any first axis that takes 1 will do.
        takes_one = all(port.takes(0, 1) for port in (*ours.inputs, *ours.outputs))
        most = max(ours.engine_batch, int(takes_one))
        if self._batch > most:
            why = f"takes at most {most}" if ours.engine_batch else "has no batch axis to join on"
            yield f"Its max_batch_size is {self._batch}, and the engine {why}."
            yield from filter(None, [ours.why_unbatched])
        is_dynamic = all(port.dims[0] == -1 for port in (*ours.inputs, *ours.outputs))
        is_completed = not (self._batch or theirs.messages("input") or theirs.messages("output"))
        if is_completed and is_dynamic and not ours.engine_batch:
            yield "It lists no tensors, so Triton would join requests on an axis that is no batch."

    def _of_tensors(self, side: str, ports: Sequence[Port]) -> Iterator[str]:
        declared = {each.text("name"): each for each in self._theirs.messages(side)}
        own, scheduled = {port.name: port for port in ports}, self._scheduled(side)
        for name in (*declared, *scheduled):
            if name not in own:
                yield f"It has an {side} {name!r}, and the engine has {', '.join(map(repr, own))}."
        # Triton completes an empty list. ONNX Runtime's back end needs only some of the outputs.
        if declared and (side == "input" or self._is_gpu):
            missing = (name for name in own if name not in (*declared, *scheduled))
            yield from (f"It lacks the {side} {name!r}." for name in missing)
        for name, tensor in declared.items():
            faults = self._of_tensor(tensor, own[name]) if name in own else ()
            yield from (f"It declares {name!r} {fault}." for fault in faults)

    def _scheduled(self, side: str) -> list[str]:
        """The tensors that Triton's schedulers feed or read, and no client does."""
        theirs, sequences = self._theirs, self._theirs.message("sequence_batching")
        names = [state.text(f"{side}_name") for state in sequences.messages("state")]
        if side == "input":
            names += [control.text("name") for control in sequences.messages("control_input")]
        return names + [n for e in theirs.messages(f"batch_{side}") for n in e.texts("target_name")]

    def _of_tensor(self, tensor: Message, port: Port) -> Iterator[str]:
        if (given := tensor.text("data_type")) not in ("", port.data_type):
            yield f"as {given}, and the engine has {port.data_type}"
        flags = {"is_shape_tensor": port.is_shape, "is_non_linear_format_io": port.is_non_linear}
        yield from (f"with {f}, wrongly" for f, on in flags.items() if tensor.is_true(f) and not on)
        if "dims" not in tensor.fields or tensor.is_true("allow_ragged_batch"):
            return
        shape = self._engine_shape(tensor, tensor.numbers("dims"))
        is_batched = bool(self._batch) and not port.is_shape
        fits = len(shape) + is_batched == len(port.dims) and all(
            port.is_dynamic(axis) if size == -1 else port.takes(axis, size)
            for axis, size in enumerate(shape, is_batched)
        )
        if not fits:
            batch = " after the batch" * is_batched
            yield f"with dims {shape}{batch}, and the engine has {port.accepted or list(port.dims)}"

    @staticmethod
    def _engine_shape(tensor: Message, dims: list[int]) -> list[int]:
        return tensor.message("reshape").numbers("shape") if "reshape" in tensor.fields else dims

    def _of_profiles(self) -> Iterator[str]:
        profiles = self._ours.profiles
        for group in self._theirs.messages("instance_group"):
            listed = group.numbers("profile")
            if absent := [index for index in listed if not 0 <= index < len(profiles)]:
                yield f"It lists profile {absent[0]}, and the engine has {len(profiles)} in all."
            elif listed and self._batch:
                leads = [r for index in listed for r in profiles[index].values() if r.min]
                if any(each.min[0] > self._batch for each in leads):
                    yield "One of its profiles takes only batches above its max_batch_size."
                if leads and max(each.max[0] for each in leads) < self._batch:
                    yield "None of its profiles takes a batch of its max_batch_size."

    def _of_warmup(self, sample: Message) -> Iterator[str]:
        ports = {port.name: port for port in self._ours.inputs}
        declared = {each.text("name"): each for each in self._theirs.messages("input")}
        given = {each.text("key"): each.message("value") for each in sample.messages("inputs")}
        if given.keys() - ports.keys() or declared.keys() - given.keys():
            yield f"feeds {', '.join(map(repr, given))}, not {', '.join(map(repr, ports))}"
            return
        batch: Shape = (max(1, sample.number("batch_size")),) if self._batch else ()
        for name, value in given.items():
            port = ports[name]
            if (data_type := value.text("data_type")) != port.data_type:
                yield f"gives {name!r} as {data_type}, and the engine has {port.data_type}"
                continue
            dims, tensor = value.numbers("dims"), declared.get(name, Message())
            reshaped = self._engine_shape(tensor, dims)
            shape = (*(() if port.is_shape else batch), *reshaped)
            is_known = -1 not in reshaped
            fits = len(shape) == len(port.dims) and all(map(port.takes, range(len(shape)), shape))
            if is_known and not fits:
                yield f"gives {name!r} the shape {list(shape)}, outside {port.accepted}"
            elif not self._has_valid_values(value, port):
                yield f"gives {name!r} values that the engine does not take"

    def _has_valid_values(self, value: Message, port: Port) -> bool:
        file = self._warmup_folder / value.text("input_data_file")
        if not (file.is_file() and (port.spec.table_rows or port.values)):
            return True
        values = np.fromfile(file, port.dtype)
        if port.values:
            return port.values.contains(tuple(values[: len(port.values.opt)].tolist()))
        return bool(np.all(values < port.spec.table_rows))
