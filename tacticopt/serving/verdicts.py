"""Judging an open-loop run: how many requests support a p99, and whether the limit was met."""

import math
from functools import cache

import numpy as np

from tacticopt.core.records.serving import LoadRun, ServerConfig
from tacticopt.serving.load_generator import Responses

# The fewest requests of which, if none is late, the p99 is shown to be within the limit.
FEWEST_REQUESTS = 459

_LATE_SHARE = 0.01
_RISK = 0.01
# A queue keeps growing if latency rises by more than this share of the time that passes.
_GROWTH = 0.03


@cache
def allowed_late(requests: int) -> int:
    """The most late requests that a system with 1% late would get away with once in 100 runs.

    This is the binomial test of MLPerf's server scenario. It is -1 for too few requests.
    """
    log_chance, total = requests * math.log1p(-_LATE_SHARE), 0.0
    for late in range(requests):
        if (total := total + math.exp(log_chance)) > _RISK:
            return late - 1
        log_chance += math.log((requests - late) / (late + 1) * _LATE_SHARE / (1 - _LATE_SHARE))
    return -1


def judge(
    config: ServerConfig, rate_per_s: float, sent: int, responses: Responses, limit_ms: float | None
) -> LoadRun:
    ms = 1000 * responses.latencies
    tenth = max(1, len(ms) // 10)
    rise_ms = float(np.median(ms[-tenth:]) - np.median(ms[:tenth]))
    # Under a generous limit, an overload would not show before the run ends.
    kept_up = len(ms) == sent and rise_ms <= _GROWTH * 1000 * sent / rate_per_s
    is_in_time = limit_ms is None or int(np.sum(ms > limit_ms)) <= allowed_late(sent)
    p50, p99 = map(float, np.quantile(ms, (0.5, 0.99), method="higher"))
    mean_batch = len(ms) / len(responses.service_times)
    return LoadRun(
        config, rate_per_s, len(ms), p50, p99, mean_batch, kept_up, kept_up and is_in_time
    )
