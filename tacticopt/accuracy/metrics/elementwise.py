"""Errors between outputs that are compared position by position.

Each metric takes one output's reference and candidate arrays over all input sets, already known
to have equal shapes, and returns the error with a note on where it lies.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tacticopt.core.tensors import Array

Pairs = Sequence[tuple[Array, Array]]
Measured = tuple[float, str]

# Below this many elements an error is too much a matter of luck to judge one set alone.
_SMALL = 64
_SCALE_GAP = 10.0
_MOST_CHANNELS = 2048
_FEWEST_PER_CHANNEL = 16
# Faint channels are judged against this floor: their last digits matter to nobody.
_FAINT = 1e-3
_TOP_K = 5


def worst(measured: Sequence[Measured]) -> Measured:
    return max(measured, key=lambda each: each[0])


def relative_l2(reference: Array, candidate: Array) -> float:
    """Absolute (the root mean square) where the reference is all zero."""
    if not reference.size:
        return 0.0
    scale = float(np.linalg.norm(reference)) or math.sqrt(reference.size)
    return float(np.linalg.norm(candidate - reference)) / scale


def l2_error(pairs: Pairs) -> Measured:
    whole = max(relative_l2(*pair) for pair in _pooled(pairs)), ""
    return worst([whole, *_faint_channel_errors(pairs)])


def differing_share(pairs: Pairs) -> Measured:
    return max(float(np.mean(a != b)) if a.size else 0.0 for a, b in _pooled(pairs)), ""


def differing_labels(pairs: Pairs) -> Measured:
    """The share of rows that differ in a column of whole numbers, such as a class beside a box."""
    rows = list(_as_rows(pairs))
    if len({reference.shape[1] for reference, _ in rows}) != 1:
        return 0.0, ""
    reference, candidate = (np.concatenate(side) for side in zip(*rows, strict=True))
    is_label = label_columns(reference) & (np.ptp(reference, axis=0) > 0)
    differs = np.round(candidate[:, is_label]) != reference[:, is_label]
    return float(differs.any(axis=1).mean()), "labels"


def label_columns(table: Array) -> Array:
    return np.asarray(np.all(table == np.round(table), axis=0))


def absolute_error(pairs: Pairs) -> Measured:
    return max(float(np.abs(b - a).max(initial=0.0)) for a, b in pairs), ""


def cosine_error(pairs: Pairs) -> Measured:
    """One minus the cosine, for the worst vector along the last axis."""
    largest = 0.0
    for reference, candidate in _as_rows(pairs):
        lengths = np.linalg.norm(reference, axis=1), np.linalg.norm(candidate, axis=1)
        with np.errstate(invalid="ignore", divide="ignore"):
            cosines = (reference * candidate).sum(axis=1) / (lengths[0] * lengths[1])
        both_zero = (lengths[0] == 0) & (lengths[1] == 0)
        largest = max(largest, float(1 - np.where(both_zero, 1, np.nan_to_num(cosines)).min()))
    return largest, ""


def top_k_error(pairs: Pairs, tolerance: float) -> Measured:
    """The share of top-5 places that go to an entry which the reference ranks clearly lower."""
    wrong = []
    for reference, candidate in _as_rows(pairs):
        chosen = np.argsort(-candidate, axis=1, kind="stable")[:, :_TOP_K]
        deserved = -np.sort(-reference, axis=1)[:, :_TOP_K]
        tie = tolerance * np.ptp(reference, axis=1, keepdims=True)
        wrong.append((np.take_along_axis(reference, chosen, axis=1) < deserved - tie).ravel())
    return float(np.concatenate(wrong).mean()) if wrong else 0.0, ""


def _as_rows(pairs: Pairs) -> Iterator[tuple[Array, Array]]:
    for reference, candidate in pairs:
        if reference.size:
            width = reference.shape[-1] if reference.ndim else 1
            yield reference.reshape(-1, width), candidate.reshape(-1, width)


def _pooled(pairs: Pairs) -> Pairs:
    large = [(a.ravel(), b.ravel()) for a, b in pairs if a.size >= _SMALL]
    small = [(a.ravel(), b.ravel()) for a, b in pairs if a.size < _SMALL]
    if small:
        large.append((np.concatenate([a for a, _ in small]), np.concatenate([b for _, b in small])))
    return large


def _faint_channel_errors(pairs: Pairs) -> Iterator[Measured]:
    """Judge apart the channels that far larger ones would swamp, as boxes do class scores."""
    shapes = [reference.shape for reference, _ in pairs]
    if len({len(shape) for shape in shapes}) != 1:
        return
    for axis, channels in enumerate(shapes[0]):
        if not 2 <= channels <= _MOST_CHANNELS or any(s[axis] != channels for s in shapes):
            continue
        per_channel = sum(reference.size for reference, _ in pairs) // channels
        if per_channel < _FEWEST_PER_CHANNEL:
            continue
        others = tuple(other for other in range(len(shapes[0])) if other != axis)
        energy = np.sum([np.square(a).sum(axis=others) for a, _ in pairs], axis=0) / per_channel
        noise = np.sum([np.square(b - a).sum(axis=others) for a, b in pairs], axis=0) / per_channel
        floor = _FAINT * min(1.0, math.sqrt(energy.max()))
        for group in _faint_groups(np.sqrt(energy)):
            scale = max(math.sqrt(energy[group].mean()), floor)
            where = f"{len(group)} of the {channels} channels on axis {axis}"
            yield math.sqrt(noise[group].mean()) / scale, where


def _faint_groups(scales: Array) -> Iterator[Array]:
    """The channels beneath each tenfold gap in scale, unless they are a few strays."""
    order = np.argsort(-scales)
    order = order[scales[order] > 0]
    for gap in np.flatnonzero(scales[order[:-1]] >= _SCALE_GAP * scales[order[1:]]):
        if 8 * (len(order) - gap - 1) >= len(scales):
            yield order[gap + 1 :]
