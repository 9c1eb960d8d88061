"""Why Triton could not serve an engine under a configuration that a user has written or edited."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tacticopt.core.records.tensors import Shape
from tacticopt.export.pbtxt import Message
from tacticopt.export.triton_config import TritonConfig
from tacticopt.export.triton_ports import Port

_BACKENDS = {"tensorrt_plan": "tensorrt", "onnxruntime_onnx": "onnxruntime"}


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
        is_open = all(port.dims[0] == -1 for port in (*ours.inputs, *ours.outputs))
        is_completed = not (self._batch or theirs.messages("input") or theirs.messages("output"))
        if is_completed and is_open and not ours.engine_batch:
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
            port.is_open(axis) if size == -1 else port.takes(axis, size)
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
