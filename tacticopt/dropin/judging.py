"""Judging the module with its engines against the module without: outputs, and generated tokens."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tacticopt.accuracy.choice import Circumstances, choose_gates
from tacticopt.accuracy.gate import Gate
from tacticopt.accuracy.intervals import chance_of_at_least
from tacticopt.accuracy.kinds import parse_gates
from tacticopt.core.errors import InputError
from tacticopt.core.records.record import Accuracy
from tacticopt.core.records.tensors import Arrays, TensorSpec
from tacticopt.dropin.dispatch import trying
from tacticopt.dropin.options import Options
from tacticopt.dropin.recording import Group, Recording, Sample, replaying
from tacticopt.dropin.runner import Runner
from tacticopt.dropin.twins import plain, twin_of
from tacticopt.frontends.calls import named_results

# A text is another one from its first other token on, so only those first ones count. Rounding
# flips a near tie now and then, also between two of PyTorch's own kernels.
_MOST_FLIPS, _BY_CHANCE = 0.05, 1e-3
# BF16 has three bits fewer than FP16, so such a module is itself further off than the default gate.
_FOR_BFLOAT16 = 0.04


@dataclass(frozen=True)
class Verdict:
    accuracy: str = ""
    tokens: str = ""
    # If the whole fails: why, and the engines that took part.
    fault: str = ""
    suspects: tuple[Runner, ...] = ()


class _Tokens(NamedTuple):
    total: int
    equal: int
    # The texts that took another turn, and the tokens up to there.
    flips: int
    before_flips: int


class Judge:
    def __init__(self, root: Any, recording: Recording, options: Options) -> None:
        self._root, self._recording, self._options = root, recording, options
        is_coarse = any(each.dtype == torch.bfloat16 for each in root.parameters()) or any(
            sample.autocast and sample.autocast[1] == torch.bfloat16
            for group in recording.groups.values()
            for sample in group.samples
        )
        self._tolerance = options.tolerance
        if is_coarse and "tolerance" not in options.keywords:
            self._tolerance = _FOR_BFLOAT16

    def output_names(self) -> set[str]:
        groups = self._recording.groups.values()
        return {name for group in groups for each in self._outputs(group, 1) for name in each}

    def verdict(self, runners: Sequence[Runner]) -> Verdict:
        worst: Accuracy | None = None
        # For each row of a decoder's recorded calls, whether its likeliest token is another one.
        flipped: list[bool] = []
        for group in self._recording.groups.values() if runners else ():
            expected = self._outputs(group)
            try:
                with trying(self._root, runners):
                    found = self._outputs(group)
            except InputError as error:
                # The code around a part may need more of its result than the values.
                if not _used(runners):
                    raise
                return Verdict(fault=repr(error.__cause__), suspects=_used(runners))
            if not (used := _used(runners)):
                continue
            if list(map(list, expected)) != list(map(list, found)):
                return Verdict(fault="the result has other tensors", suspects=used)
            if group.signature and group.signature.stage:
                flipped += _flipped(expected, found)
            accuracies = list(self._accuracies(expected, found))
            # In half precision, the module's own error adds to that of its engines.
            if not all(each.passed for each in accuracies) and (exact := self._in_fp32(group)):
                accuracies = list(self._accuracies(exact, found))
            for accuracy in accuracies:
                if not accuracy.passed:
                    return Verdict(fault=str(accuracy), suspects=used)
                worst = max(worst or accuracy, accuracy, key=lambda each: each.worst.error)
        summary = str(worst or "")
        if not (runners and self._recording.generations):
            return Verdict(summary)
        tokens = self._tokens(runners)
        if not (tokens.total and (used := _used(runners))):
            return Verdict(summary)
        words = f"{tokens.equal / tokens.total:.1%} of {tokens.total} generated tokens are equal"
        flips, choices = tokens.flips + sum(flipped), tokens.before_flips + len(flipped)
        allowed = max(_MOST_FLIPS, self._options.tolerance)
        if chance_of_at_least(flips, choices, allowed) < _BY_CHANCE:
            return Verdict(fault=f"only {words}", suspects=used)
        return Verdict(summary, words)

    def _outputs(self, group: Group, most: int | None = None) -> list[Arrays]:
        found = []
        with replaying(self._root):
            for sample in group.samples[:most]:
                result = sample.copy(group.module).given_to(group.module.forward)
                found.append(_arrays(result))
        return found

    def _in_fp32(self, group: Group) -> list[Arrays] | None:
        """The outputs of the module's twin, if that runs."""
        with suppress(Exception), replaying(twin := twin_of(group.module)):
            samples = (each.copy(group.module, plain) for each in group.samples)
            return [_arrays(twin.forward(*each.args, **each.kwargs)) for each in samples]
        return None

    def _accuracies(self, expected: list[Arrays], found: list[Arrays]) -> Iterator[Accuracy]:
        """One for each set of outputs, as a module that stays in PyTorch may have several."""
        for names in dict.fromkeys(tuple(each) for each in expected if each):
            theirs, ours = ([e for e in side if tuple(e) == names] for side in (expected, found))
            specs = [TensorSpec(name, a.dtype.name, a.shape) for name, a in theirs[0].items()]
            gates = parse_gates(self._options.gates_for(names), specs)
            kinds = choose_gates(gates.kinds, theirs, (), Circumstances(named=gates.named)).kinds
            yield Gate(specs, kinds, self._tolerance, gates.functions).judge(theirs, ours)

    def _tokens(self, runners: Sequence[Runner]) -> _Tokens:
        expected = self._generated()
        with trying(self._root, runners):
            found = self._generated()
        total = equal = flips = before_flips = 0
        for theirs, ours in zip(expected, found, strict=False):
            same = [a == b for a, b in zip(theirs, ours, strict=False)]
            same += [False] * abs(len(theirs) - len(ours))
            total, equal, flips = total + len(same), equal + sum(same), flips + (not all(same))
            before_flips += len(same) if all(same) else same.index(False) + 1
        return _Tokens(total, equal, flips, before_flips)

    def _generated(self) -> list[list[int]]:
        """The new tokens of each text."""
        texts: list[list[int]] = []
        for module, sample in self._recording.generations:
            with replaying(self._root):
                result = sample.copy(module).given_to(module.generate)
            with suppress(KeyError, TypeError):
                tokens = result if torch.is_tensor(result) else result["sequences"]
                if tokens.ndim == 2 and not tokens.is_floating_point():
                    texts += tokens[:, _prompt_length(module, sample) :].tolist()
        return texts


def _used(runners: Sequence[Runner]) -> tuple[Runner, ...]:
    return tuple(each for each in runners if each.calls)


def _arrays(result: Any) -> Arrays:
    leaves = (each for each in named_results(result) if torch.is_tensor(each[1]))
    return {name: plain(tensor.to_dense()).numpy().copy() for name, tensor in leaves}


def _flipped(expected: list[Arrays], found: list[Arrays]) -> Iterator[bool]:
    for theirs, ours in zip(expected, found, strict=True):
        if "logits" in theirs and theirs["logits"].shape == ours["logits"].shape:
            first, second = (each["logits"][:, -1].argmax(-1) for each in (theirs, ours))
            yield from (first != second).ravel().tolist()


def _prompt_length(module: Any, sample: Sample) -> int:
    """A decoder alone repeats its prompt."""
    given = (*sample.args[:1], sample.kwargs.get("input_ids"), sample.kwargs.get("inputs"))
    prompt = next(filter(torch.is_tensor, given), None)
    return 0 if prompt is None or module.config.is_encoder_decoder else int(prompt.shape[-1])
