"""Forms: the leader again, with each slow layer written in the form that was fastest alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tacticopt.core.records.recipe import quantized_type
from tacticopt.core.records.record import FORMED
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import WAIT, History, Proposal


@dataclass(frozen=True)
class Forms:
    # A wider leader waits until a repair has had its chance.
    only_in_16_bits: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space, forms = history.space, analysis.forms
        if not (forms and space.has_forms and history.ranking):
            return
        leader = history.ranking[0].trial
        precision = history.precision_of(leader.settings)
        earlier = [trial for trial in history.at_precision(precision) if trial.origin == FORMED]
        has_won = any(trial.recipe.forms == leader.recipe.forms for trial in earlier)
        if has_won or earlier[1:] or quantized_type(precision):
            return
        is_due = precision in ("fp16", "bf16") or not self.only_in_16_bits
        if not (is_due and forms.are_offered(leader.settings)):
            return
        # Earlier builds may change the leader, and later ones are to have its forms.
        if history.pending:
            yield WAIT
        if history.builds_left < 1:
            return
        choices = forms.choices(leader, space, history.trials)
        # If all of them together failed or lost, the larger gains get one more build.
        choices = choices[: len(choices) // 2] if earlier else choices
        chosen = leader.recipe.forms | {node: f for each in choices for node, f in each.items()}
        if chosen != leader.recipe.forms:
            recipe = replace(leader.recipe.for_accuracy, forms=chosen)
            yield Proposal(leader.settings, FORMED, recipe=recipe, builds_on=leader.number)
