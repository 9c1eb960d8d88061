"""The groups of nodes that leave 8 bits together, and an estimate of the time that each saves."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tacticopt.core.records.recipe import Calibration, Site

# An unquantized node among 8-bit convolutions needs its input in floats. Each element costs the
# 8-bit saving of about this many multiplications: a rough estimate, from ResNet-50 on an H100.
_WORK_OF_CONVERTING = 1000
# Measuring a group's effect takes one run of the model on the host.
_MOST_GROUPS = 80


class Group(NamedTuple):
    nodes: tuple[str, ...]
    # In multiplications. Only the ratios between groups mean anything.
    saving: float


def groups_of(sites: Sequence[Site]) -> list[Group]:
    """Layers that read one tensor are a group, and so is a residual addition or an attention.

    In a large model, neighbouring groups are merged.
    """
    members: dict[object, list[Site]] = defaultdict(list)
    for site in sites:
        members[frozenset((site.node, site.partner)) if site.partner else site.tensor].append(site)
    groups, step = list(members.values()), math.ceil(len(members) / _MOST_GROUPS) or 1
    merged = (
        [site for group in groups[start : start + step] for site in group]
        for start in range(0, len(groups), step)
    )
    calibration = Calibration(tuple(sites))
    names = (tuple(dict.fromkeys(site.node for site in own)) for own in merged)
    whole = saving_of(sites)
    # A convolution takes its residual addition with it.
    return [Group(own, max(1.0, whole - saving_of(calibration.without(own)))) for own in names]


def saving_of(sites: Sequence[Site]) -> float:
    # The input of a stem convolution or a matrix product is in floats anyway.
    converted = (site.size for site in sites if site.kind not in ("stem", "product"))
    return sum(site.work for site in sites) + _WORK_OF_CONVERTING * sum(converted)
