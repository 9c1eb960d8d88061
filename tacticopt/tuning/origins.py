"""Why a trial was built, where it is no baseline."""

from tacticopt.core.record import ON_A_CACHE

OPENING = "opening"
MIXED = "mixed"
LEAVE_OUT = "leave-out"
SURVEY = "survey"
RUNNERS_UP = "runners-up"
SPLICE = "splice"
ROUTE = "route"
REPEAT = "repeat"
OPTUNA = "optuna"
# From a head start.
INHERITED = "inherited"
REPLAY, GIVEN_CACHE = ON_A_CACHE

ON_TACTICS = (SURVEY, RUNNERS_UP, SPLICE)
