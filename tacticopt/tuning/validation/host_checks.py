"""The checks of a search that need only ONNX Runtime, so that `convert` can make them too."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from tacticopt.accuracy.gate import Gate
from tacticopt.accuracy.wandering import random_operators
from tacticopt.core.arrays.saved_sets import SavedSets, save_sets
from tacticopt.core.errors import InputError
from tacticopt.core.records.build_input import Source
from tacticopt.core.records.record import Dimension
from tacticopt.core.records.request import Request
from tacticopt.core.records.shape_text import shapes_value
from tacticopt.core.records.tensors import Arrays, ModelInfo
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.reference.outputs import (
    check_reference,
    compute_reference,
    keeping_open,
    write_reference,
)
from tacticopt.tuning.validation.batch_probe import BatchProbe
from tacticopt.tuning.validation.range_probe import RangeProbe

_MOST_CHECKED = 64
_FEW = 3
_REPEATED_SETS = 16


@dataclass(frozen=True)
class Findings:
    dimensions: tuple[Dimension, ...]
    notices: tuple[str, ...] = ()


def check_on_host(source: Source, sets: ValidationSets) -> list[str]:
    """Refuse a model that does not run on these shapes and inputs. Otherwise return notices."""
    model, request = source.model, source.request
    inputs, outputs = (source.scratch / f"checked-{side}.npz" for side in ("in", "out"))
    with keeping_open():
        notices = check_range(source, sets)
        needed = sorted({*range(min(sets.own_count, _MOST_CHECKED)), *sets.timed})
        save_sets(inputs, (sets.all[index] for index in needed))
        if not write_reference(source.path, inputs, outputs, sets.is_synthetic):
            return ["ONNX Runtime cannot run this model, so its shapes are not checked."]
        probe = RangeProbe(source, sets)
        notices += probe.notices(probe.steps())
    reference = SavedSets(outputs)
    notices += check_reference(reference)
    gate = Gate(model.outputs, request.gates, request.tolerance)
    # The timed sets at the end of this reference are out of step with `sets`.
    check_repeatable(source, sets, reference[: sets.own_count], gate)
    return notices


def check_range(source: Source, sets: ValidationSets, plugins: Sequence[str] = ()) -> list[str]:
    """Refuse a range that the model cannot run, and mend the resized sets that are invalid."""
    probe = RangeProbe(source, sets, plugins)
    broken = {index: each for index in sets.resized if probe.failure_on(each := sets.all[index])}
    probe.check_ends()
    changes = {
        index: valid
        for index, arrays in broken.items()
        if (valid := probe.made_valid(arrays)) or index not in sets.timed
    }
    if changes:
        sets.mend(changes)
    dropped = (broken[index] for index, valid in changes.items() if not valid)
    points = [shapes_value({name: a.shape for name, a in arrays.items()}) for arrays in dropped]
    return [
        f"No valid inputs could be made for {point}, so accuracy is not checked there. Add a set "
        "of about those shapes to --inputs."
        for point in dict.fromkeys(points)
    ]


def ask_host(
    source: Source, sets: ValidationSets, reference: SavedSets, plugins: Sequence[str]
) -> Findings:
    """Which open dimensions are batches, and what runs inside the range."""
    dimensions = batches_on_host(
        source.path, source.model, source.request, *telling_sets(sets, reference), plugins
    )
    probe = RangeProbe(source, sets, plugins)
    steps = probe.steps([each.is_batch for each in dimensions])
    stepped = (replace(each, step=step) for each, step in zip(dimensions, steps, strict=True))
    return Findings(tuple(stepped), probe.notices(steps))


def batches_on_host(
    path: Path,
    model: ModelInfo,
    request: Request,
    inputs: Sequence[Arrays],
    outputs: Sequence[Arrays],
    plugins: Sequence[str],
) -> tuple[Dimension, ...]:
    def run(asked: Sequence[Arrays]) -> list[Arrays] | None:
        with suppress(InputError):
            return compute_reference(path, asked, True, plugins)
        return None

    is_coarse = model.has_halves or bool(model.quantized)
    return BatchProbe(model, request, run, is_coarse).dimensions(inputs, outputs)


def telling_sets(sets: ValidationSets, reference: SavedSets) -> tuple[SavedSets, SavedSets]:
    """The inputs and outputs of the timed sets, the first few and the resized ones."""
    indexes = dict.fromkeys([*sets.timed, *range(min(sets.own_count, _FEW)), *sets.resized])
    return sets.all.select(indexes), reference.select(indexes)


def check_repeatable(
    source: Source,
    sets: ValidationSets,
    reference: SavedSets,
    gate: Gate,
    plugins: Sequence[str] = (),
    keeps_seeds: bool = False,
) -> None:
    """Refuse a random model that fails the gate against itself, as every candidate would."""
    if not random_operators(model := source.model):
        return
    count = min(len(reference), _REPEATED_SETS)
    first = sets.all[:count]
    inputs, outputs = (source.scratch / f"again-{side}.npz" for side in ("in", "out"))
    # Every new session repeats a seed's random numbers, so only a second pass differs.
    save_sets(inputs, first if keeps_seeds else chain(first, first))
    if not write_reference(source.path, inputs, outputs, sets.is_synthetic, plugins):
        return
    again = SavedSets(outputs)[-count:]
    if (accuracy := gate.judge(reference[:count], again, sets.samples(range(count)))).passed:
        return
    raise InputError(
        f"{model.file_name} draws random numbers ({', '.join(random_operators(model))}), and a "
        f"second run fails the accuracy gate against the first: {accuracy}."
        + ("" if keeps_seeds else " TensorRT ignores a seed in the model."),
        "Export it with the noise as an input, give --inputs that turn the noise off, "
        "or search with a --gate module:function that allows for the noise.",
    )
