"""The stages, in the order of their likely gains. The first with a proposal gets the next build."""

from collections.abc import Iterator
from typing import Protocol

from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal
from tacticopt.tuning.strategy.stages.forms import Forms
from tacticopt.tuning.strategy.stages.graph_rewrites import RewritesApart, RewritesTogether
from tacticopt.tuning.strategy.stages.leads import BuildRoutes, CombinedLeads, Leads
from tacticopt.tuning.strategy.stages.precision_fallback import PrecisionFallback
from tacticopt.tuning.strategy.stages.precisions import GuardedExpert, Precisions
from tacticopt.tuning.strategy.stages.quantization import PartialQuantization, QuantizedForms
from tacticopt.tuning.strategy.stages.remedies import Steadying, WithinMemory
from tacticopt.tuning.strategy.stages.tactics import Tactics
from tacticopt.tuning.strategy.stages.traced_repair import TracedRepair


class Stage(Protocol):
    """Keeps no state, so that a resumed search goes on just where it was."""

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        """Candidates that have no trial yet, the likeliest first. The supply must run out."""


STAGES: tuple[Stage, ...] = (
    Steadying(),
    TracedRepair(),
    RewritesTogether(only_if_unrepaired=True),
    GuardedExpert(),
    RewritesTogether(),
    Precisions(),
    PartialQuantization(only_if_promising=True),
    Forms(only_in_16_bits=True),
    RewritesApart(only_if_in_doubt=True),
    PrecisionFallback(leaves_half=True),
    QuantizedForms(only_if_leading=True),
    WithinMemory(),
    Leads(only_structural=True),
    BuildRoutes(only_if_asked_for=True),
    # The other knobs do little but redraw the tactics, so a short budget goes here first.
    Tactics(only_at_last_chance=True),
    Leads(),
    PrecisionFallback(),
    Forms(),
    RewritesApart(),
    CombinedLeads(),
    Tactics(),
    # 8 bits that do not lead get no further build until the floats have had theirs.
    PartialQuantization(),
    QuantizedForms(),
    BuildRoutes(),
)
