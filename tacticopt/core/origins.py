"""Why a trial was built, where it is no baseline."""

OPENING = "opening"
MIXED = "mixed"
LEAVE_OUT = "leave-out"
SURVEY = "survey"
RUNNERS_UP = "runners-up"
SPLICE = "splice"
ROUTE = "route"
REPEAT = "repeat"
OPTUNA = "optuna"
# From a warm start.
INHERITED = "inherited"
REPLAY = "replay"
GIVEN_CACHE = "given cache"

# Another build chose their tactics.
ON_A_CACHE = (REPLAY, GIVEN_CACHE)
ON_TACTICS = (SURVEY, RUNNERS_UP, SPLICE)
