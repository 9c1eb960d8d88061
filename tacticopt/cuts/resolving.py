"""A search's options for a part. Those on inputs are the whole model's, and the rest the part's."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tacticopt.accuracy.kinds import gate_items
from tacticopt.backends.protocol import Offerer
from tacticopt.core.errors import InputError, TacticoptError
from tacticopt.core.records.commands import range_options
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.request import TASK_GATES
from tacticopt.core.records.tensors import Arrays, ModelInfo, TensorSpec, Whole, is_file_of
from tacticopt.cuts.inner_inputs import BY_DATA, InnerInputs
from tacticopt.cuts.keeping import keep_part
from tacticopt.data.shapes.dimensions import dimension_names
from tacticopt.data.shapes.grammar import parse_dims, parse_shapes
from tacticopt.data.shapes.resolve import (
    FROM_INPUTS,
    ShapeOptions,
    given_sizes,
    matching_inputs,
    resolve_shapes,
)
from tacticopt.data.shapes.served import ShapeMix
from tacticopt.data.synthetic import make_inputs
from tacticopt.request.resolve import (
    Feed,
    NamesOption,
    Options,
    Resolved,
    advising,
    feed_of,
    resolve,
)
from tacticopt.store.store import Store

_EXAMPLES = 3


class Part(NamedTuple):
    path: Path
    model: ModelInfo
    resolved: Resolved
    # Whether its description came from the store.
    is_recalled: bool


def parse_names(flag: str, option: NamesOption) -> tuple[str, ...]:
    """Text is a row of CSV, so a name with a comma goes in double quotes."""
    if isinstance(option, str):
        # Windows' shell leaves single quotes around a value.
        row = re.sub(r"(?s)^'(.*)'$", r"\1", option.strip())
        row = re.sub(r'("(?:[^"]|"")*")|\s*,\s*|\s*[\r\n]\s*', lambda found: found[1] or ",", row)
        option = filter(None, next(csv.reader([row]), []))
    names = () if option is None else tuple(option)
    if option is not None and not (names and all(isinstance(name, str) for name in names)):
        raise InputError(f"{flag} names no tensor.", "Give tensors' names, or leave it out.")
    return tuple(dict.fromkeys(names))


def resolve_cut(
    path: Path, options: Options, builder: Offerer, store: Store, progress: Progress
) -> Part:
    starts = tuple(sorted(parse_names("--from", options.from_)))
    ends = parse_names("--outputs", options.outputs)
    known: list[ModelInfo] = []
    with suppress(TacticoptError):
        known = [entry.record.model for entry in store.entries_with_parts(path)]
    parts = [model for model in known if model.whole]
    given = replace(parts[0].given if parts else _describe_whole(path), file_name=path.name)
    whole, plugins = Whole(str(path), given), [str(each) for each in options.plugins]
    outer, refusal = None, None
    try:
        with advising(options, given, path):
            outer = feed_of(_for_whole(options, given, bool(starts)), given, progress)
    except InputError as error:
        # The inputs and shapes may be the part's own, but a generator cannot be read again.
        if isinstance(options.inputs, Iterator):
            raise
        refusal = error
    examples = examples_of(given, outer) if outer else None
    try:
        file = keep_part(store, whole, starts, ends, examples, plugins)
    except InputError as error:
        from tacticopt.cuts.probing import UndeclaredError

        if refusal and isinstance(error, UndeclaredError):
            raise refusal from None
        raise
    recalled = next((each for each in parts if _is_at(each, file)), None)
    model = replace(recalled or describe_part(file), file_name=path.name, whole=whole)
    _check_gates(options, model)
    if outer:
        options = replace(options, shapes=_less_outer(options.shapes, model))
        feed = inner_feed(options, model, outer, file.parent, progress)
    else:
        try:
            feed = feed_of(options, model, progress)
        except InputError:
            assert refusal
            raise refusal from None
    try:
        resolved = resolve(options, model, builder, progress, feed)
    except InputError:
        if not recalled:
            raise
        # The options may name a rewrite that the stored description lacks.
        recalled, model = None, replace(describe_part(file), file_name=path.name, whole=whole)
        resolved = resolve(options, model, builder, progress, feed)
    outer_shapes = {
        n: r for n, r in (outer.ranges if outer else {}).items() if n not in feed.ranges
    }
    request = replace(resolved.request, starts=starts, ends=ends, outer_shapes=outer_shapes)
    return Part(file, model, replace(resolved, request=request), recalled is not None)


def uncut(model: ModelInfo, resolved: Resolved) -> tuple[ModelInfo, Resolved]:
    """The whole model with its own inputs, on which an export is compared with its module."""
    if not model.whole:
        return model, resolved
    if not (outer := resolved.outer):
        raise InputError(
            "A module is compared with its export on the module's own inputs, not on a part's.",
            "Give those as --inputs, or their sizes.",
        )
    request = replace(resolved.request, shapes=outer.ranges, served=outer.served, gates={})
    return model.given, replace(resolved, request=request, dataset=outer.dataset)


def examples_of(model: ModelInfo, feed: Feed) -> Callable[[], list[Arrays]]:
    if dataset := feed.dataset:
        return lambda: [batch.inputs for batch in islice(dataset, _EXAMPLES)]
    return lambda: make_inputs(model.inputs, feed.ranges)


def describe_part(path: Path) -> ModelInfo:
    from tacticopt.rewrites.applying import describe_model

    return describe_model(path)


def inner_feed(
    options: Options, model: ModelInfo, outer: Feed, notes: Path, progress: Progress
) -> Feed:
    """What the part is given when the whole model is given `outer`."""
    given = {spec.name for spec in model.given.inputs}
    is_inner = any(spec.name not in given for spec in model.inputs)
    if is_inner and "uint8" in str(options.input_types).lower():
        raise InputError(
            "--input-type uint8 is for pictures, and with --from the engine takes inner tensors.",
            "Use --input-type fp16, or leave it out.",
        )
    plugins = [str(each) for each in options.plugins]
    inner = InnerInputs(model, outer.dataset, outer.ranges, plugins, progress)
    mix, notices = ShapeMix(options.serve, model.inputs), list(outer.notices)
    stated = given_sizes(model.inputs, options.shapes)
    sizes = inner.sizes(notes, stated) | mix.span
    ranges, more = resolve_shapes(model.inputs, options.shapes, (), sizes)
    # A batch of 1 that the model assumed is said once.
    notices += (each for each in more if each not in notices)
    derived = {*dimension_names(model.inputs)} - {*dimension_names(model.given.inputs), *stated}
    if any(sizes[name][0] != sizes[name][2] for name in derived & sizes.keys()):
        notices = [each for each in notices if not each.startswith(FROM_INPUTS)]
        by_data = " Those that depend on values get half to twice what was seen."
        notices.append(
            "The part's sizes are worked out from the model's inputs."
            + by_data * any(name.startswith(BY_DATA) for name in derived)
            + " The engine will refuse other sizes. To choose them, add these options with your "
            f"own: {range_options(model.inputs, ranges)}"
        )
    return Feed(
        options.io_types(model),
        ranges,
        outer.dataset and inner.dataset(ranges),
        mix.within(ranges),
        tuple(notices),
        outer.input_notices,
        inner.made_up(ranges) if is_inner and not outer.dataset else None,
        outer,
    )


def _is_at(model: ModelInfo, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return is_file_of(model, path)
    return False


def _describe_whole(path: Path) -> ModelInfo:
    from tacticopt.model.reading import read_with_graph

    return read_with_graph(path, is_cut=True)[0]


def _for_whole(options: Options, model: ModelInfo, has_starts: bool) -> Options:
    serve = options.serve
    try:
        ShapeMix(serve, model.inputs)
    except InputError:
        # It speaks of the part's inputs, or else the part will refuse it.
        serve = ()
    return replace(
        options,
        shapes=_only(options.shapes, lambda name, is_dim: _has(model.inputs, name, is_dim)),
        serve=serve,
        input_types=() if has_starts else options.input_types,
        output_types=(),
    )


def _less_outer(shapes: ShapeOptions, model: ModelInfo) -> ShapeOptions:
    """A name that neither has stays, to be refused."""
    inner = [spec for spec in model.inputs if not _has(model.given.inputs, spec.name, False)]

    def keeps(name: str, is_dim: bool) -> bool:
        if not _has(model.given.inputs, name, is_dim):
            return True
        # A `*` that is meant for the model's inputs may match an inner tensor too.
        return _has(model.inputs, name, is_dim) and (is_dim or not _has(inner, name, False))

    return _only(shapes, keeps)


def _has(inputs: Sequence[TensorSpec], name: str, is_dim: bool) -> bool:
    if is_dim:
        return name in dimension_names(inputs)
    return bool(matching_inputs(name, inputs))


def _only(shapes: ShapeOptions, keeps: Callable[[str, bool], bool]) -> ShapeOptions:
    corners = (shapes.shapes, shapes.min_shapes, shapes.opt_shapes, shapes.max_shapes)
    plain, low, best, high = (
        {name: shape for name, shape in parse_shapes(each).items() if keeps(name, False)}
        for each in corners
    )
    dims = {name: sizes for name, sizes in parse_dims(shapes.dims).items() if keeps(name, True)}
    return ShapeOptions(plain, low, best, high, dims)


def _check_gates(options: Options, model: ModelInfo) -> None:
    """A task's figure on a tensor that only looks like its answer would pass a wrong engine."""
    kept, own = ({spec.name for spec in each.outputs} for each in (model, model.given))
    for name, kind in gate_items(options.gates or ()):
        if name in own - kept:
            raise InputError(
                f"--gate names {name!r}, which --outputs leaves out.",
                f"The gate judges the part's outputs: {', '.join(map(repr, sorted(kept)))}.",
            )
        is_task = isinstance(kind, str) and kind.strip().lower().replace("-", "") in TASK_GATES
        if is_task and name not in kept and not kept <= own:
            raise InputError(
                f"--gate {kind} judges a model's answers, and the part ends at inner tensors.",
                f"Leave it out. Or if one of them holds the answers, name it: --gate TENSOR={kind}",
            )
