"""How long recorded calls take as their caller sees it: until a GPU has finished them too."""

import time
from typing import Any

import torch

from tacticopt.dropin.dispatch import trying
from tacticopt.dropin.recording import Group, replaying
from tacticopt.dropin.runner import Runner

_ROUNDS = 3
# A slow module is timed on fewer calls.
_ROUND_S = 0.5


def eager_ms(group: Group) -> float:
    """The mean of a call."""
    first = _round(group)
    return _mean_ms([first, _round(group, len(first))])


def both_ms(root: Any, group: Group, runner: Runner) -> tuple[float, float]:
    """The mean of a call in PyTorch and with the engine, which take turns."""
    theirs, ours = [_round(group)], []
    for _ in range(_ROUNDS):
        with trying(root, [runner]):
            ours.append(_round(group, len(theirs[0])))
        theirs.append(_round(group, len(theirs[0])))
    return _mean_ms(theirs[1:]), _mean_ms(ours)


def _mean_ms(rounds: list[list[float]]) -> float:
    """Each call counts with its best time, since a first run and a busy machine only add to it."""
    best = [min(times) for times in zip(*rounds, strict=True)]
    return 1000 * sum(best) / max(1, len(best))


def _round(group: Group, count: int | None = None) -> list[float]:
    devices = {each.device for each in group.module.parameters() if each.is_cuda}
    if not devices and torch.cuda.is_initialized():
        devices = {torch.cuda.current_device()}

    def now() -> float:
        for device in devices:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    times: list[float] = []
    with replaying(group.module):
        for sample in group.fresh():
            started = now()
            sample.given_to(group.module.forward)
            times.append(now() - started)
            if len(times) == count or (count is None and sum(times[1:]) > _ROUND_S):
                break
    return times
