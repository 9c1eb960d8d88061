"""The stages, in the order of their likely gains. The first with a proposal gets the next build."""

from tacticopt.tuning.strategy.stages.build_routes import BuildRoutes
from tacticopt.tuning.strategy.stages.eight_bit_forms import EightBitForms
from tacticopt.tuning.strategy.stages.graph_rewrites import RewritesApart, RewritesTogether
from tacticopt.tuning.strategy.stages.guarded_expert import GuardedExpert
from tacticopt.tuning.strategy.stages.leads import CombinedLeads, Leads
from tacticopt.tuning.strategy.stages.precision_fallback import PrecisionFallback
from tacticopt.tuning.strategy.stages.precisions import Precisions
from tacticopt.tuning.strategy.stages.protocol import Stage
from tacticopt.tuning.strategy.stages.quantization import PartialQuantization
from tacticopt.tuning.strategy.stages.remedies import WithinMemory
from tacticopt.tuning.strategy.stages.steadying import Steadying
from tacticopt.tuning.strategy.stages.tactics import Tactics

STAGES: tuple[Stage, ...] = (
    Steadying(),
    RewritesTogether(),
    GuardedExpert(),
    Precisions(),
    PartialQuantization(only_if_promising=True),
    RewritesApart(only_if_in_doubt=True),
    PrecisionFallback(leaves_half=True),
    EightBitForms(only_if_leading=True),
    WithinMemory(),
    Leads(only_structural=True),
    BuildRoutes(only_if_asked_for=True),
    # The other knobs do little but redraw the tactics, so a short budget goes here first.
    Tactics(only_at_last_chance=True),
    Leads(),
    PrecisionFallback(),
    RewritesApart(),
    CombinedLeads(),
    Tactics(),
    # 8 bits that do not lead get no further build until the floats have had theirs.
    PartialQuantization(),
    EightBitForms(),
    BuildRoutes(),
)
