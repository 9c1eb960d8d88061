"""From the options as typed to a canonical request."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast, get_args

from tacticopt.accuracy.kinds import Gates, GatesOption, parse_gates
from tacticopt.backends.protocol import Offerer
from tacticopt.core.errors import InputError, suggest
from tacticopt.core.files import StrPath, existing_file, sha256_file
from tacticopt.core.records.commands import Sizes
from tacticopt.core.records.interface import Interface, with_pixels
from tacticopt.core.records.knobs import Capabilities
from tacticopt.core.records.options import keywords_in
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.request import DEFAULT_TOLERANCE, Objective, Request, Served
from tacticopt.core.records.tensors import ModelInfo, ShapeRange
from tacticopt.core.serial import digest
from tacticopt.core.text import parse_size, parse_tolerance
from tacticopt.core.user_code import name_of
from tacticopt.data.dataset import Batch, Dataset, Inputs
from tacticopt.data.processor import Preprocess, Processor
from tacticopt.data.readers.registry import InputsOption, open_dataset
from tacticopt.data.reading import ColumnsOption, LabelsOption, Reading
from tacticopt.data.shapes.dimensions import Symbol
from tacticopt.data.shapes.missing import MissingSizesError
from tacticopt.data.shapes.resolve import (
    SampleShapes,
    ShapeOptions,
    given_ranges,
    given_sizes,
    resolve_shapes,
)
from tacticopt.data.shapes.served import ServeOption, ShapeMix
from tacticopt.request.features import find_python_plugins, parse_features
from tacticopt.request.io_types import IoTypes, TypesOption, parse_io_types
from tacticopt.request.restrictions import (
    KnobsOption,
    parse_routes,
    restrict_knobs,
    without_uncalibrated,
)

_GATE_LEDGERS = ".gates"
# A row of CSV, or the names themselves.
NamesOption = str | Iterable[str] | None


@dataclass(frozen=True)
class Options:
    shapes: ShapeOptions = field(default_factory=ShapeOptions)
    inputs: InputsOption | None = None
    precision: str | Sequence[str] | None = None
    tolerance: str | float = DEFAULT_TOLERANCE
    gates: GatesOption = ()
    knobs: KnobsOption = ()
    tactic_sources: str | None = None
    plugins: Sequence[StrPath] = ()
    cuda_graph: bool = True
    objective: str = "median"
    serve: ServeOption = ()
    build_routes: str | Sequence[str] = ()
    # Text such as `512MiB`, or bytes.
    max_memory: str | int | None = None
    max_engine_size: str | int | None = None
    preprocess: Preprocess | None = None
    labels: LabelsOption | None = None
    columns: ColumnsOption = ()
    trust_remote_code: bool = False
    # Where the user's modules are looked for first: a manifest's folder.
    folder: Path = Path()
    input_types: TypesOption = ()
    output_types: TypesOption = ()
    ignore_padding: bool = False
    outputs: NamesOption = None
    from_: NamesOption = None
    python_plugins: str | Sequence[StrPath] = ()
    # The builder features as typed, by their keywords.
    features: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_keywords(cls, given: Mapping[str, Any]) -> "Options":
        """Build the options from the keywords of `tacticopt.search`. Any may be missing."""
        shapes, own, features = (
            {keyword: given[keyword] for keyword in keywords_in(group) if keyword in given}
            for group in ("shapes", "request", "features")
        )
        return cls(ShapeOptions(**shapes), **own, features=features)

    @property
    def keywords(self) -> dict[str, Any]:
        """The shape options and the request's, under the keywords of `tacticopt.search`."""
        return vars(self) | vars(self.shapes)

    @property
    def is_cut(self) -> bool:
        return self.outputs is not None or self.from_ is not None

    def io_types(self, model: ModelInfo) -> IoTypes:
        given = given_ranges(model.inputs, self.shapes)
        return parse_io_types(
            self.input_types, self.output_types, model, given, self.preprocess, self.folder
        )


@dataclass(frozen=True)
class Feed:
    """What a model is given: its inputs' types and shapes, and the user's samples."""

    types: IoTypes
    ranges: dict[str, ShapeRange]
    dataset: Dataset | None
    served: tuple[Served, ...] = ()
    notices: tuple[str, ...] = ()
    input_notices: tuple[str, ...] = ()
    made_up: Iterable[Batch] | None = None
    outer: "Feed | None" = None


@dataclass(frozen=True)
class Resolved:
    request: Request
    offer: Capabilities
    # The user's inputs, in batches that the engine accepts.
    dataset: Dataset | None
    plugins: tuple[str, ...]
    notices: list[str]
    gates: Gates = field(default_factory=Gates)
    has_label_file: bool = False
    # Those of the notices that say how the inputs were read, which the record keeps.
    input_notices: tuple[str, ...] = ()
    # For a part with no dataset: what the model computes from made-up inputs.
    made_up: Iterable[Batch] | None = None
    # For a part: what the whole model is given, unless the inputs are the part's own.
    outer: Feed | None = None


def feed_of(options: Options, model: ModelInfo, progress: Progress | None = None) -> Feed:
    types = options.io_types(model)
    inputs = _dynamic_inputs(options, model, types, progress or Progress())
    samples = SampleShapes(model.inputs, () if inputs is None else inputs.examples())
    mix = ShapeMix(options.serve, model.inputs)
    usual, assumed = _usual_sizes(options, model, inputs, mix)
    ranges, notices = resolve_shapes(model.inputs, options.shapes, samples, usual | mix.span)
    types.check_channels(model, ranges)
    dataset = None if inputs is None else inputs.fitted(ranges)
    input_notices = () if inputs is None else tuple(inputs.notices)
    return Feed(types, ranges, dataset, mix.within(ranges), (*notices, *assumed), input_notices)


def resolve(
    options: Options,
    model: ModelInfo,
    builder: Offerer,
    progress: Progress | None = None,
    feed: Feed | None = None,
) -> Resolved:
    tolerance = parse_tolerance(options.tolerance)
    if options.objective not in get_args(Objective):
        raise InputError(
            f"There is no objective {options.objective!r}.",
            suggest(options.objective, get_args(Objective)),
        )
    gates = parse_gates(options.gates or (), model.outputs, options.folder)
    gates.check_tolerance(tolerance)
    feed = feed or feed_of(options, model, progress)
    types, dataset = feed.types, feed.dataset
    notices = [*feed.notices, *types.notices, *feed.input_notices]
    plugins = [existing_file(plugin, "plugin library") for plugin in options.plugins]
    plugins += find_python_plugins(options.python_plugins, options.folder)
    request = Request(
        shapes=feed.ranges,
        inputs_sha256=None if dataset is None else dataset.fingerprint(),
        tolerance=tolerance,
        gates=gates.kinds,
        tactic_sources=parse_tactic_sources(options.tactic_sources or ""),
        plugins_sha256=tuple(sorted(map(sha256_file, plugins))),
        objective=cast(Objective, options.objective),
        served=feed.served,
        max_memory=_ceiling("--max-memory", options.max_memory),
        max_engine_size=_ceiling("--max-engine-size", options.max_engine_size),
        preprocess=_preprocess_name(options.preprocess),
        gates_sha256=gates.sha256(),
        input_types=types.inputs,
        output_types=types.outputs,
        ignore_padding=bool(options.ignore_padding) and _has_padded_outputs(model, notices),
    )
    features = parse_features(options.features, Interface(model, request), plugins)
    request = replace(request, features=features)
    offer = builder.offer(model, request)
    if request.max_memory and not offer.memory_knob:
        notices.append("--max-memory has no effect: it is a limit on a GPU's memory.")
        request = replace(request, max_memory=None)
    knobs = restrict_knobs(options.knobs, options.precision, options.cuda_graph, offer, notices)
    knobs = without_uncalibrated(knobs, offer, lambda: _can_calibrate(dataset), notices)
    request = replace(request, knobs=knobs | parse_routes(options.build_routes, offer))
    return Resolved(
        request,
        offer,
        dataset,
        tuple(map(str, plugins)),
        notices,
        gates,
        options.labels is not None,
        feed.input_notices,
        feed.made_up,
        feed.outer,
    )


def with_gate_files(resolved: Resolved, store_root: Path) -> Resolved:
    """Watch which files the user's gates read, and tell the request by those that have changed."""
    gates, request = resolved.gates, resolved.request
    if not gates.functions:
        return resolved
    from tacticopt.accuracy.gate_files import GateFiles

    files = GateFiles(store_root / _GATE_LEDGERS / f"{request.gates_sha256}.json")
    functions = {kind: files.watching(function) for kind, function in gates.functions.items()}
    resolved = replace(resolved, gates=replace(gates, functions=functions))
    if changed := files.changed():
        request = replace(request, gates_sha256=digest([request.gates_sha256, changed]))
        return replace(resolved, request=request)
    return resolved


def resolve_or_advise(
    options: Options,
    model: ModelInfo,
    builder: Offerer,
    path: Path,
    progress: Progress | None = None,
) -> Resolved:
    """Like `resolve`, but advice on dynamic sizes is worked out from the model's file."""
    with advising(options, model, path):
        return resolve(options, model, builder, progress)


@contextmanager
def advising(options: Options, model: ModelInfo, path: Path) -> Iterator[None]:
    try:
        yield
    except MissingSizesError as error:
        # Imported late, since a cached search needs no onnx.
        from tacticopt.request.shape_advice import advise

        raise advise(error.missing_sizes, path, model, options.plugins) from None


def parse_tactic_sources(text: str) -> dict[str, bool]:
    """trtexec's `-CUBLAS,+CUDNN`: changes to TensorRT's default set."""
    changes = {}
    for item in filter(None, map(str.strip, text.upper().split(","))):
        if not re.fullmatch(r"[+-]\w+", item):
            raise InputError(
                f"{item!r} does not turn a tactic source on or off.",
                "Write it like --tactic-sources=-CUBLAS,+CUDNN.",
            )
        changes[item[1:]] = item[0] == "+"
    return dict(sorted(changes.items()))


def _dynamic_inputs(
    options: Options, model: ModelInfo, types: IoTypes, progress: Progress
) -> Inputs | None:
    given = given_ranges(model.inputs, options.shapes)
    # A model's own processor also goes with arrays and with no inputs, as does any preprocessing
    # for an engine that scales pixels.
    is_usual = types.has_pixels or isinstance(options.preprocess, Processor)
    needed, usual = (None, options.preprocess) if is_usual else (options.preprocess, None)
    if options.inputs is not None:
        reading = Reading(given, needed, usual, options.labels, options.folder, progress)
        reading = replace(reading, columns=options.columns, outputs=model.outputs)
        return open_dataset(options.inputs, with_pixels(model.inputs, types.inputs), reading)
    if needed is not None or options.labels is not None:
        raise InputError("--preprocess and --labels need --inputs.", "Add it, or leave them out.")
    if options.columns:
        raise InputError("--column needs --inputs.", "Add it, or leave --column out.")
    return None


def _usual_sizes(
    options: Options, model: ModelInfo, inputs: Inputs | None, mix: ShapeMix
) -> tuple[dict[Symbol, Sizes], list[str]]:
    """Those of a model with a tokenizer, and notices."""
    if not isinstance(options.preprocess, Processor):
        return {}, []
    from tacticopt.data.texts.sizes import usual_sizes

    stated = mix.span | given_sizes(model.inputs, options.shapes)
    return usual_sizes(model, options.preprocess, stated, inputs)


def _has_padded_outputs(model: ModelInfo, notices: list[str]) -> bool:
    if model.mask is None:
        raise InputError(
            f"--ignore-padding needs one mask like [batch, tokens] that goes into an attention, "
            f"in opset 11 or later, and {model.file_name} has none.",
            "Export the model with its attention mask as an input, or leave the option out.",
        )
    if not model.mask.outputs:
        notices.append("--ignore-padding has no effect: no output has a value for each token.")
    return bool(model.mask.outputs)


def _preprocess_name(given: Preprocess | None) -> str | None:
    if isinstance(given, Processor):
        return given.name
    if given is None or callable(given):
        return None if given is None else name_of(given)
    return given.strip() if ":" in given else given.strip().lower()


def _can_calibrate(dataset: Dataset | None) -> bool:
    return dataset is not None and dataset.can_calibrate()


def _ceiling(option: str, given: str | int | None) -> int | None:
    size = parse_size(given) if isinstance(given, str) else given
    if size is not None and size < 1:
        raise InputError(f"{option} cannot be {given!r}.", "Write it like 512MiB or 2GiB.")
    return None if size is None else int(size)
