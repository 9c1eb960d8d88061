"""Opens the engines that a diagnostic command examines: entries, or plain files from any tool."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

from tacticopt.backends.choice import BackendChoice, choose_backend
from tacticopt.backends.matching import match_machine, stored_plan
from tacticopt.backends.protocol import EngineFiles, Runtime, Session
from tacticopt.core.arrays.checks import check_names, check_shapes
from tacticopt.core.arrays.saved_sets import SavedSets
from tacticopt.core.errors import BackendError, InputError, MachineError, NoMatchingEntryError
from tacticopt.core.files import user_path
from tacticopt.core.records.commands import point_options
from tacticopt.core.records.knobs import CUDA_GRAPH
from tacticopt.core.records.request import Workload, heaviest
from tacticopt.core.records.tensors import Arrays, Shape, ShapeRange, TensorSpec, is_file_of
from tacticopt.core.records.traffic import MOST_CALLS, Replay
from tacticopt.cuts.keeping import find_graph, find_whole
from tacticopt.cuts.reading import ThroughTheModel
from tacticopt.data.dataset import Dataset, Inputs
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import Reading, check_input_sizes
from tacticopt.data.resizing import Point, extent_of, has_shapes, set_at
from tacticopt.data.shapes.resolve import (
    FROM_INPUTS,
    ShapeOptions,
    given_ranges,
    point_within,
    resolve_shapes,
)
from tacticopt.data.traffic import replay_of
from tacticopt.gpu.lock import holding_device
from tacticopt.hub.processors import opened_preprocess, recorded_preprocess
from tacticopt.store.entry import INPUTS_FILE, Entry
from tacticopt.store.lookup import find_entries
from tacticopt.store.models import model_places
from tacticopt.store.store import Store

Notify = Callable[[str], None]

_LONGEST_HEADER = 1 << 24
# The most input sets that a search for a layer runs on.
MOST_IN_MEMORY = 64


@dataclass(frozen=True)
class DiagnoseOptions:
    """Where to find engines, and how to run them."""

    store: Store
    choice: BackendChoice = field(default_factory=lambda: BackendChoice("auto"))
    shapes: str | None = None
    inputs: str | None = None
    preprocess: str | None = None
    labels: str | None = None
    plugins: tuple[str, ...] = ()
    # None launches an entry as it was tuned, and a plain file without a graph.
    cuda_graph: bool | None = None
    flush_l2: bool = False
    allow_host_code: bool = False
    notify: Notify = lambda message: None
    dims: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    # Where the whole model is, which computes the inputs of an engine for a part of it.
    model: str | None = None

    @property
    def shape_options(self) -> ShapeOptions:
        return ShapeOptions(self.shapes, dims=self.dims)


@dataclass(frozen=True)
class Subject:
    label: str
    runtime: Runtime
    plan: EngineFiles
    # The weighted input sets that the engine is raced on.
    workload: Workload
    entry: Entry | None = None
    # The model's inputs, or a plain engine's own.
    specs: Sequence[TensorSpec] = ()
    # Raced on in the place of the workload.
    replay: Replay | None = None

    def as_tuned(self) -> "Subject":
        """With the inputs and the traffic that the entry's search timed."""
        entry = self.require_entry()
        workload, replay = entry.workload(), None
        if calls := entry.record.outcome.replayed:
            kept = SavedSets(entry.verified(INPUTS_FILE))
            specs, mask = entry.record.interface.inputs, entry.record.model.mask
            replay = replay_of(calls, specs, workload, kept, mask)
        return replace(self, workload=workload, replay=replay)

    @property
    def inputs(self) -> Arrays:
        """The workload's most heavily weighted input set, used for all but the race."""
        return heaviest(self.workload)

    @property
    def timed_at(self) -> str:
        """The options that ask for the shapes of `inputs`."""
        arrays = self.for_model(self.inputs)
        point = {spec.name: extent_of(spec, arrays[spec.name]) for spec in self.specs}
        return point_options(self.specs, point) if point else ""

    @contextmanager
    def loaded(self, cuda_graph: bool | None = None) -> Iterator[tuple[Session, bool]]:
        """A session that is ready to time, and whether it launches a graph."""
        plan = self.plan if cuda_graph is None else _launched(self.plan, cuda_graph)
        with closing(self.runtime.open(plan)) as session:
            yield session, session.prepare(self.inputs)

    def require_entry(self) -> Entry:
        if self.entry is None:
            raise InputError(
                f"{self.label} is a plain file, with no record of how it was built and how it ran.",
                "Make an entry with `tacticopt search`, or time the file with `tacticopt bench`.",
            )
        return self.entry

    def for_model(self, arrays: Arrays) -> Arrays:
        """The engine's inputs, in the types and layout of the model's."""
        return self.entry.record.interface.to_model(arrays) if self.entry else arrays

    def input_sets(self, options: DiagnoseOptions) -> list[Arrays]:
        """For the model: the user's first input sets if any, and otherwise the entry's own."""
        if (dataset := self.dataset(options)) is None:
            return list(map(self.for_model, self.require_entry().checked_sets()[0]))
        return [batch.inputs for batch in islice(dataset, MOST_IN_MEMORY)]

    def dataset(self, options: DiagnoseOptions) -> Dataset | None:
        record = self.require_entry().record
        inputs = _given_inputs(record.interface.model_inputs, options, self)
        return None if inputs is None else _fitted(inputs, record.request.shapes, options)

    def model_path(self, given: str | None) -> Path | None:
        """The engine's ONNX model, if it can be found. For an entry, the checksum must match."""
        if given and not Path(given).is_file():
            raise InputError(f"There is no model at {given}.", "Check --model.")
        if self.entry is None:
            is_onnx = self.runtime.target.backend == "cpu"
            return Path(given) if given else self.plan.engine if is_onnx else None
        model = self.entry.record.model
        if model.whole:
            try:
                return find_graph(self.entry, given, self.label)
            except InputError:
                if given:
                    raise
                return None
        for place in [Path(given)] if given else [Path(self.label), *model_places(self.entry)]:
            path = place.absolute()
            has_files = all(
                f.is_file() for f in (path, *(path.parent / n for n in model.weight_files))
            )
            if has_files and is_file_of(model, path):
                return path
        if given:
            raise InputError(
                f"{given} is not the model that this entry was tuned from.",
                f"Give that {model.file_name}, with its weights, as --model.",
            )
        return None

    def require_model(self, given: str | None) -> Path:
        if path := self.model_path(given):
            return path
        raise InputError(
            f"This needs the ONNX model behind {self.label}, which has moved or changed.",
            "Give it with --model.",
        )


@contextmanager
def opened(references: Sequence[str], options: DiagnoseOptions) -> Iterator[list[Subject]]:
    """Open the referenced engines, and hold their device's lock while the context lasts."""

    def announce() -> nullcontext[None]:
        options.notify("Waiting for another tacticopt process to finish with the device.")
        return nullcontext()

    with tempfile.TemporaryDirectory() as scratch:
        found = [
            _find(reference, options, Path(scratch, f"{index}.cache"))
            for index, reference in enumerate(references)
        ]
        devices = {subject.runtime.device_id for subject in found}
        if len(devices) > 1:
            raise InputError(
                "An engine for the processor cannot be compared with one for the GPU.",
                "Choose one with --backend, or measure each by itself.",
            )
        with holding_device(devices.pop(), announce):
            subjects = [_with_inputs(subject, options) for subject in found]
            yield _on_one_traffic(_on_one_mix(subjects, options), options)


def header_bytes(path: Path) -> int:
    """The size of an Ultralytics header: a length, then that many bytes of JSON."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(4), "little")
        if not 0 < length < min(_LONGEST_HEADER, path.stat().st_size - 4):
            return 0
        try:
            return 4 + length if isinstance(json.loads(file.read(length)), dict) else 0
        except (RecursionError, ValueError):
            return 0


def _find(reference: str, options: DiagnoseOptions, spare_cache: Path) -> Subject:
    try:
        entries = find_entries(options.store, reference)
    except NoMatchingEntryError:
        path = user_path(reference).absolute()
        if not path.is_file():
            raise
        is_model = path.suffix.lower() == ".onnx"
        backend = choose_backend(options.choice.name)
        if is_model and backend != "cpu":
            raise
        if not is_model and backend == "cpu":
            _refuse_engine_on_cpu(reference, options)
        if is_model:
            options.notify(f"{reference} has no entry, so it runs with ONNX Runtime's defaults.")
        runtime = replace(options.choice, name=backend).runtime()
        offset = 0 if is_model else header_bytes(path)
        plan = EngineFiles(path, spare_cache, {}, plugins=options.plugins, offset=offset)
        plan = replace(plan, allows_host_code=options.allow_host_code)
        entry = None
    else:
        entry, runtime = match_machine(entries, options.choice)
        entry.verify_engine()
        plan = stored_plan(entry.folder, entry.record, options.plugins or None)
    if options.cuda_graph is not None:
        plan = _launched(plan, options.cuda_graph)
    return Subject(reference, runtime, replace(plan, flush_l2=options.flush_l2), (), entry)


def _refuse_engine_on_cpu(reference: str, options: DiagnoseOptions) -> None:
    if options.choice.name == "cpu":
        raise InputError(
            f"{reference} is not an .onnx file, so the processor cannot run it.",
            "Leave out --backend cpu for a TensorRT engine.",
        )
    raise MachineError(
        f"{reference} is taken for a TensorRT engine, and this machine has no NVIDIA GPU.",
        "Run this where the engine was built. On the processor, only .onnx files run.",
    )


def _launched(plan: EngineFiles, cuda_graph: bool) -> EngineFiles:
    return replace(plan, settings={**plan.settings, CUDA_GRAPH: cuda_graph})


def _with_inputs(subject: Subject, options: DiagnoseOptions) -> Subject:
    if entry := subject.entry:
        specs, ranges = entry.record.interface.model_inputs, entry.record.request.shapes
        subject = replace(subject, specs=specs)
        if not (options.inputs or options.shapes or options.dims):
            return subject.as_tuned()
        inputs, calls = _choose_inputs(specs, ranges, options, subject)
        replay = Replay(_narrowed(subject, calls)) if calls else None
        return replace(subject, workload=_narrowed(subject, [(inputs, 1.0)]), replay=replay)
    try:
        session = subject.runtime.open(subject.plan)
    except BackendError as error:
        others = " If TensorRT-RTX built it, add --backend tensorrt-rtx."
        cure = error.cure + (others if subject.runtime.target.backend == "tensorrt" else "")
        raise InputError(error.cause, cure) from error
    with closing(session):
        specs, ranges = session.interface()
        inputs, _ = _choose_inputs(specs, ranges, options)
        # So that RTX compiles its kernels once, and not in each of a race's loads.
        session.prepare(inputs)
        session.save_cache()
    return replace(subject, workload=[(inputs, 1.0)], specs=specs)


def _on_one_mix(subjects: list[Subject], options: DiagnoseOptions) -> list[Subject]:
    """Give all subjects the same mix of shapes: times on different workloads do not compare."""
    mixed = next((subject for subject in subjects if len(subject.workload) > 1), None)
    if mixed is None:
        return subjects
    mix = [(mixed.for_model(arrays), weight) for arrays, weight in mixed.workload]
    for subject in subjects:
        try:
            _check_runs(subject, mix)
        except InputError as error:
            raise InputError(
                f"{subject.label} cannot run the shapes that {mixed.label} serves. {error.cause}",
                "Compare them at one shape, with --shapes or --dim.",
            ) from error
    options.notify(
        f"Races use the weighted mix of shapes that {mixed.label} serves, and other measurements "
        "use its most heavily weighted shape. For one shape, add --shapes."
    )
    return [replace(subject, workload=_narrowed(subject, mix)) for subject in subjects]


def _on_one_traffic(subjects: list[Subject], options: DiagnoseOptions) -> list[Subject]:
    """Give all subjects the first one's traffic that has any, or none if one cannot run it."""
    first = next((subject for subject in subjects if subject.replay), None)
    if len(subjects) == 1 or not (first and first.replay):
        return subjects
    calls = [(first.for_model(arrays), weight) for arrays, weight in first.replay.calls]
    for subject in subjects:
        try:
            _check_runs(subject, calls)
        except InputError:
            options.notify(
                f"{subject.label} cannot run the traffic of {first.label}, so each engine is "
                "timed at its own shapes. To choose them, add --shapes or --dim."
            )
            return [replace(each, replay=None) for each in subjects]
    return [replace(each, replay=Replay(_narrowed(each, calls))) for each in subjects]


def _check_runs(subject: Subject, mix: Workload) -> None:
    if subject.entry:
        specs, ranges = subject.entry.record.model.inputs, subject.entry.record.request.shapes
    else:
        with closing(subject.runtime.open(subject.plan)) as session:
            specs, ranges = session.interface()
    for arrays, _ in mix:
        check_names(arrays, specs)
        if ranges or subject.entry:
            check_shapes(arrays, specs, ranges)
        elif not all(_fits(spec, arrays[spec.name].shape) for spec in specs):
            raise InputError("Its inputs have other shapes.")


def _fits(spec: TensorSpec, shape: Shape) -> bool:
    pairs = zip(spec.dims, shape, strict=False)
    return all(dim == size or not isinstance(dim, int) for dim, size in pairs)


def _narrowed(subject: Subject, mix: Workload) -> Workload:
    """Only for timing, so values that are no pixels are clipped."""
    if subject.entry is None:
        return mix
    return [(subject.entry.record.interface.to_engine(arrays), weight) for arrays, weight in mix]


def _given_inputs(
    specs: Sequence[TensorSpec], options: DiagnoseOptions, subject: Subject | None
) -> Inputs | None:
    """With the entry's own preprocessing. If that is a function, the user must name it."""
    ranges = given_ranges(specs, options.shape_options)
    if not options.inputs:
        if options.preprocess or options.labels:
            raise InputError(
                "--preprocess and --labels need --inputs.", "Add it, or leave them out."
            )
        return None
    record = subject.require_entry().record if subject else None
    reading = Reading(
        ranges,
        opened_preprocess(options.preprocess, options.store),
        recorded_preprocess(record.request.preprocess if record else None, options.store),
        options.labels,
        columns=options.columns,
        outputs=record.model.outputs if record else (),
    )
    if subject and record and record.model.whole:
        entry = subject.require_entry()
        whole = partial(find_whole, entry, options.model, subject.label)
        return ThroughTheModel(options.inputs, specs, reading, record, whole)
    return open_dataset(options.inputs, specs, reading)


def _fitted(inputs: Inputs, ranges: dict[str, ShapeRange], options: DiagnoseOptions) -> Dataset:
    dataset = inputs.fitted(ranges)
    for notice in inputs.notices:
        options.notify(notice)
    return dataset


def _choose_inputs(
    specs: Sequence[TensorSpec],
    ranges: dict[str, ShapeRange],
    options: DiagnoseOptions,
    subject: Subject | None = None,
) -> tuple[Arrays, Workload]:
    """The set to time, and the user's first sets as traffic, if their shapes differ."""
    dataset = _given_inputs(specs, options, subject)
    if not ranges:
        # A plain ONNX file states no ranges, and takes whatever it is given.
        samples = () if dataset is None else dataset.examples()
        ranges, notices = resolve_shapes(specs, options.shape_options, samples)
        for notice in (each for each in notices if not each.startswith(FROM_INPUTS)):
            options.notify(notice)
    point = point_within(specs, options.shape_options, ranges)
    calls: Workload = []
    if dataset is None:
        inputs = set_at(point, specs, None)
    else:
        inputs = _nearest(fitted := _fitted(dataset, ranges, options), point, specs)
        if options.shapes or options.dims:
            check_input_sizes(specs, {name: ShapeRange(s, s, s) for name, s in point.items()})
            inputs = set_at(point, specs, inputs)
        elif any(each.min != each.max for each in ranges.values()):
            calls = _as_traffic(fitted)
    for arrays, _ in [(inputs, 1.0), *calls]:
        check_shapes(arrays, specs, ranges)
    return inputs, calls


def _as_traffic(dataset: Dataset) -> Workload:
    sets = [batch.inputs for batch in islice(dataset, MOST_CALLS)]
    shapes = {tuple(array.shape for array in arrays.values()) for arrays in sets}
    return [(arrays, 1 / len(sets)) for arrays in sets] if len(shapes) > 1 else []


def _nearest(dataset: Dataset, point: Point, specs: Sequence[TensorSpec]) -> Arrays:
    """An early set that has these shapes, or else the first."""
    sets = (batch.inputs for batch in islice(dataset, MOST_IN_MEMORY))
    first = next(sets)
    return next((each for each in chain([first], sets) if has_shapes(each, point, specs)), first)
