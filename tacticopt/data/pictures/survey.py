"""A look at all of a dataset's deep and transparent pictures, before any is prepared."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tacticopt.core.arrays.prefetch import prefetched
from tacticopt.core.text import counted
from tacticopt.data.pictures.decoding import has_ground, opened
from tacticopt.data.pictures.deep_pixels import declared_white, deep_pixels, is_deep
from tacticopt.data.pictures.depth import FULL_16_BITS, Levels, white_of

# Alpha is mostly opaque throughout, and a cached search should not decode every picture to see so.
_MOST_SEARCHED_FOR_A_GROUND = 64


@dataclass
class Survey:
    # For each type of deep pixels.
    whites: dict[str, int] = field(default_factory=dict)
    # The choices that shape the pixels, for the fingerprint. Ordinary pictures need none.
    choices: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def survey_pictures(root: Path, names: Iterable[str], threads: int) -> Survey:
    deep, with_alpha = [], []
    for name in names:
        with opened(root / name) as (image, _):
            if is_deep(image) and not declared_white(image):
                deep.append(name)
            if image.has_transparency_data:
                with_alpha.append(name)
    by_type: dict[str, list[Levels]] = defaultdict(list)
    for levels in prefetched(lambda name: _levels(root, name), deep, threads):
        by_type[levels.dtype].append(levels)
    survey = Survey()
    for dtype, pictures in sorted(by_type.items()):
        _add_depth(survey, dtype, pictures)
    searched = with_alpha[:_MOST_SEARCHED_FOR_A_GROUND]
    if clear := next((name for name in searched if _has_clear_ground(root / name)), None):
        survey.choices.append("on a ground")
        survey.notices.append(
            f"Pictures with a transparent ground, such as {clear}, are laid on white, or on black "
            "if they are light."
        )
    return survey


def _add_depth(survey: Survey, dtype: str, pictures: Sequence[Levels]) -> None:
    survey.whites[dtype] = white = white_of(pictures)
    if (dtype, white) != ("uint16", FULL_16_BITS):
        survey.choices.append(f"{dtype} up to {white}")
        survey.notices.append(
            f"White is taken to be {white:,} in {counted(len(pictures), f'{dtype} picture')}, "
            f"whose largest value is {max(each.high for each in pictures):g}."
        )
    if gapped := [each.name for each in pictures if each.has_gaps]:
        survey.notices.append(
            f"NaN or infinite pixels lie in {counted(len(gapped), 'picture')}, such as "
            f"{gapped[0]}. NaN gets the picture's mean, and infinity is clipped."
        )


def _levels(root: Path, name: str) -> Levels:
    with opened(root / name) as (image, file):
        return Levels.of(name, deep_pixels(image, file)[0])


def _has_clear_ground(path: Path) -> bool:
    with opened(path) as (image, file):
        if is_deep(image):
            return has_ground(deep_pixels(image, file)[1])
        return has_ground(np.asarray(image.convert("RGBA").getchannel("A")))
