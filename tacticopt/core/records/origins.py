"""The stored values of `Trial.origin`, which say why a trial other than a baseline was built."""

# A likely winner, tried before Optuna: graph rewrites, a precision, or a knob's lead value.
OPENING = "opening"
# Mixed precision: FP16 or BF16 with some nodes kept in FP32.
MIXED = "mixed"
# Partial quantization: INT8 or FP8 with some nodes left unquantized.
LEAVE_OUT = "leave-out"
# Tactic search: the leader rebuilt, to record each layer's candidate tactics.
SURVEY = "survey"
# Tactic search: every hot layer forced to its next-ranked tactic.
RUNNERS_UP = "runners-up"
# Tactic search: every layer forced to the tactic that profiled fastest.
SPLICE = "splice"
# A TensorRT build route, or a combination of routes.
ROUTE = "route"
# A rebuild of earlier settings, for a new draw of tactics or to replace a lost engine.
REPEAT = "repeat"
# A rebuild of an engine whose answers wandered, with the settings that may mend that.
STEADIED = "steadied"
# A suggestion of Optuna's TPE sampler.
OPTUNA = "optuna"
# Warm start: an earlier winner's settings, as the first trial of a search.
INHERITED = "inherited"
# Warm start: an earlier winner rebuilt with its timing cache and recipe.
REPLAY = "replay"
# Warm start: an earlier winner's engine with the new weights put into it, and no build.
REFIT = "refit"
# A build on the user's `--timing-cache`.
GIVEN_CACHE = "given cache"

# Origins whose tactics another build chose, through its timing cache.
ON_A_CACHE = (REPLAY, REFIT, GIVEN_CACHE)
# The origins of the tactic search.
ON_TACTICS = (SURVEY, RUNNERS_UP, SPLICE)
