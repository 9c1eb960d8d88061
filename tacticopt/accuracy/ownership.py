"""Which outputs a gate may take, when it was asked for several.

A gate that looks only at decisions or directions is blind to a regression head or a depth map. So
it takes the outputs that their values, the labels or their names show to be its own.
"""

from collections.abc import Callable, Collection, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tacticopt.accuracy.metrics.class_maps import WHITE, channels_first, is_decided, is_soft
from tacticopt.accuracy.metrics.classification import as_decisions, first_choices, label_skill
from tacticopt.accuracy.metrics.ctc_frames import frame_rank, text_outputs
from tacticopt.accuracy.metrics.vectors import (
    are_distributions,
    are_probabilities,
    without_pooled_axes,
)
from tacticopt.accuracy.preview import Preview, is_named
from tacticopt.core.arrays.saved_sets import Samples
from tacticopt.core.records.tensors import Array

# A score is as often a rating as a chance.
_CHANCES = "logit|prob"
CLASS_SCORES = f"{_CHANCES}|score|class"
_FEATURES = f"emb|feat|hidden|latent|attn|attention|^(?!.*({CLASS_SCORES})).*pool"
_QUANTITIES = "regress|(?<![a-z])reg(?![a-z])|box|depth|dispar|flow|normals|keypoint|landmark"
_OTHERS = f"{_FEATURES}|{_QUANTITIES}"
# The words of a name that make one number a measurement.
_MEASURES = (
    "(?<![a-z])(age|angle|steering|speed|distance|offset|value|price|rating|count|yaw|pitch|roll)"
    "s?(?![a-z])"
)
_MASKS = "mask|seg|logit|prob|alpha|matte"
# Fewer numbers than these are coordinates or measurements, and not an embedding.
_SHORTEST_VECTOR = 16
_MOST_MEASUREMENTS = 5
_FEWEST_SAMPLES = 8


class Claim(IntEnum):
    # The values leave the gate nothing to decide.
    REFUTED = 0
    # Taken only on the user's word.
    UNLIKELY = 1
    # Taken if no other output may be meant.
    POSSIBLE = 2
    # Taken if no other output is shown.
    LIKELY = 3
    SHOWN = 4


class _Owner(NamedTuple):
    claim: Callable[[str, Preview], Claim]
    # An output's decisions, by which one output shows another to be of its kind.
    answers: Callable[[Array], Array] | None = None


def own_outputs(
    kind: str, names: Sequence[str], vouched: Collection[str], preview: Preview, may_guess: bool
) -> list[str]:
    """Of the outputs whose shapes suit the gate, its own. The user has named the `vouched`.

    With `may_guess`, the gate must be meant for one of these, so a lone possible one is taken.
    """
    if not (owner := _OWNERS.get(kind)):
        return list(names)
    claims = {name: owner.claim(name, preview) for name in names}
    # For ids, the share of changed decisions is the default gate's own error.
    ids = [n for n in names if kind == "top1" and preview.sets[0][n].dtype.kind != "f"]
    if kind in ("top1", "top5") and (labelled := _fitting_the_labels(names, preview)):
        claims[labelled] = Claim.SHOWN
    shown = [name for name in names if claims[name] == Claim.SHOWN]
    possible = [n for n in names if Claim.POSSIBLE <= claims[n] < Claim.SHOWN and n not in ids]
    if answers := owner.answers:
        witnesses = [*shown, *ids, *(name for name in possible if is_named(name, "aux"))]
        first = preview.sets[0]
        for name in possible:
            for other in set(witnesses) - {name}:
                if _agree(answers(first[name]), answers(first[other])):
                    shown += name, other
    likely = [name for name in possible if claims[name] == Claim.LIKELY]
    taken = shown or likely or (possible if may_guess and len(possible) == 1 else [])
    return [n for n in names if n in (*taken, *ids) or (n in vouched and claims[n] > Claim.REFUTED)]


def _fitting_the_labels(names: Sequence[str], preview: Preview) -> str | None:
    skills = {name: label_skill(preview.batches(name), preview.samples) for name in names}
    return max((name for name in names if skills[name] > 0), key=skills.__getitem__, default=None)


def _agree(first: Array, second: Array) -> bool:
    if first.size != second.size or first.size < _FEWEST_SAMPLES:
        return False
    by_chance = np.unique(first, return_counts=True)[1].max() / first.size
    return bool(np.mean(first.ravel() == second.ravel()) > (1 + by_chance) / 2)


def _by_name(name: str, own: str, others: str = _OTHERS) -> Claim:
    if is_named(name, others):
        return Claim.UNLIKELY
    return Claim.SHOWN if is_named(name, own) else Claim.POSSIBLE


def _as_class_scores(name: str, preview: Preview) -> Claim:
    batches = [np.atleast_1d(without_pooled_axes(each)) for each in preview.batches(name)]
    first, claim = batches[0], _by_name(name, CLASS_SCORES)
    if first.dtype.kind != "f" or not first.size:
        return min(claim, Claim.POSSIBLE)
    decisions = as_decisions(first, first, preview.samples[0])
    if decisions.size > first.size or first.ndim == 1:
        values = np.concatenate([each.ravel() for each in batches])
        if not are_probabilities(values) and (values.min() >= 0 or values.max() <= 0):
            return Claim.REFUTED if len(values) >= _FEWEST_SAMPLES else min(claim, Claim.UNLIKELY)
    if decisions.size > first.size:
        if is_named(name, f"{_QUANTITIES}|{_MEASURES}") and not is_named(name, _CHANCES):
            return Claim.REFUTED
        return _by_name(name, _CHANCES)
    if are_distributions(first):
        return Claim.SHOWN if claim >= Claim.POSSIBLE else claim
    if _are_measurements(batches):
        return Claim.REFUTED
    # Every sigmoid of a head of attributes is an answer, and not only the largest.
    is_doubtful = are_probabilities(first) or not is_named(name, f"{_CHANCES}|class")
    return min(claim, Claim.LIKELY) if is_doubtful else claim


def _are_measurements(batches: Sequence[Array]) -> bool:
    """Whether a few columns are all positive and one is always the largest, as height and age."""
    if len(widths := {each.shape[-1] for each in batches}) > 1 or max(widths) > _MOST_MEASUREMENTS:
        return False
    rows = np.concatenate([each.reshape(-1, each.shape[-1]) for each in batches])
    is_constant = len(rows) >= _FEWEST_SAMPLES and np.ptp(rows.argmax(axis=1)) == 0
    return bool(is_constant and rows.min() >= 0 and not are_probabilities(rows))


def _as_map(name: str, preview: Preview) -> Claim:
    batches = [channels_first(each) for each in preview.batches(name) if each.size]
    claim = _by_name(name, _MASKS)
    if not batches or (first := batches[0]).dtype.kind == "b":
        return Claim.SHOWN
    if_decided = Claim.SHOWN if claim >= Claim.POSSIBLE else claim
    lowest, highest = min(each.min() for each in batches), max(each.max() for each in batches)
    has_channels = first.shape[1] > 1 and first.dtype.kind == "f"
    if has_channels and are_distributions(first, axis=1):
        return if_decided
    if all(map(are_probabilities, batches)):
        return if_decided if any(map(is_decided, batches)) else claim
    if has_channels or (first.dtype.kind == "f" and lowest < 0):
        return claim
    is_whole = first.dtype.kind != "f" or np.array_equal(first, np.rint(first))
    if is_whole and not any(map(is_soft, batches)):
        return if_decided if highest <= WHITE else min(claim, Claim.POSSIBLE)
    if not is_whole and not 0.75 * WHITE <= highest <= WHITE + 1:
        return Claim.REFUTED
    return if_decided if any(is_decided(each / WHITE) for each in batches) else claim


def _as_frames(name: str, preview: Preview) -> Claim:
    if text_outputs([name], preview):
        return Claim.SHOWN
    first = preview.sets[0][name]
    is_other = first.ndim < frame_rank(first) or is_named(name, _OTHERS)
    return Claim.UNLIKELY if is_other else Claim.POSSIBLE


def _as_vectors(name: str, preview: Preview) -> Claim:
    first = np.atleast_1d(without_pooled_axes(preview.sets[0][name]))
    claim = _by_name(name, _FEATURES, _QUANTITIES) if first.dtype.kind == "f" else Claim.UNLIKELY
    is_long = min(first.shape[-1], first.shape[1] if first.ndim > 3 else np.inf) >= _SHORTEST_VECTOR
    is_map = first.ndim == 3 and first.min(initial=np.inf) > 0
    return Claim.SHOWN if claim == Claim.POSSIBLE and is_long and not is_map else claim


def _classes(output: Array) -> Array:
    return first_choices(as_decisions(output, output, Samples())) if output.size else output


def _pixels(output: Array) -> Array:
    planes = channels_first(output)
    if output.dtype.kind != "f" or not output.size:
        return output
    threshold = 0.5 if are_probabilities(output) else 0.0
    return np.asarray(planes.argmax(axis=1) if planes.shape[1] > 1 else planes > threshold)


_OWNERS = {
    **dict.fromkeys(("top1", "top5", "topk"), _Owner(_as_class_scores, _classes)),
    "iou": _Owner(_as_map, _pixels),
    "ctc": _Owner(_as_frames),
    "cosine": _Owner(_as_vectors),
}
