"""Seeded timings whose truth is known."""

from contextlib import contextmanager

import numpy as np

from tacticopt.measure.sampling import Series


class Machine:
    """Loads that land a little differently, noisy launches, and `weather` over time."""

    def __init__(self, seed, weather=lambda seconds: 1.0, load_spread=0.005, outliers=0.0):
        self.random = np.random.default_rng(seed)
        self.weather = weather
        self.load_spread = load_spread
        self.outliers = outliers
        self.now_s = 0.0
        self.loaded = 0
        self.most_loaded = 0

    def engine(self, true_ms, tail=None):
        @contextmanager
        def load():
            level = true_ms * self.random.lognormal(0, self.load_spread)

            def timer(launches):
                samples = (
                    level * self.weather(self.now_s) * self.random.lognormal(0, 0.003, launches)
                )
                # A neighbour's time slice.
                samples += 2.0 * (self.random.random(launches) < self.outliers)
                if tail:
                    samples *= np.where(self.random.random(launches) < 0.05, tail, 1)
                self.now_s += samples.sum() / 1000
                return samples.tolist()

            self.now_s += 0.02
            self.loaded += 1
            self.most_loaded = max(self.most_loaded, self.loaded)
            yield timer
            self.loaded -= 1

        return load

    def clock(self):
        return self.now_s


WEATHER = {
    "quiet": {},
    "drift": {"weather": lambda seconds: 1 + 0.2 * seconds},
    "step": {"weather": lambda seconds: 1.0 if seconds < 0.3 else 1.5},
    "outliers": {"outliers": 0.1},
    "bursts": {"weather": lambda seconds: 1.08 if seconds % 0.047 < 0.015 else 1, "outliers": 0.05},
    "wide load offsets": {"load_spread": 0.01},
}


def series_of(level, seed=0, count=3000, noise=0.01, host_ms=0.01, waits=0.0, readings=None):
    """`level` maps the share of the launches that are done to milliseconds."""
    random = np.random.default_rng(seed)
    device = np.vectorize(level, otypes=[float])(np.arange(count) / count)
    device *= random.lognormal(0, noise, count)
    wall = device + 0.005 + waits
    at_s = (np.cumsum(wall) - wall) / 1000
    taken = [(at_s[i], readings(i / count)) for i in range(0, count, 30)] if readings else []
    return Series(at_s, device, np.broadcast_to(host_ms, count), wall, tuple(taken))
