"""A testbed whose batches take known times on a clock of its own."""

import math
from bisect import bisect_right

import numpy as np

from tacticopt.core.errors import BackendError
from tacticopt.serving.load_generator import Responses
from tacticopt.serving.mix import Mix
from tacticopt.serving.testbed import Footprint


class QueueingTestbed:
    """A batch's transfers overlap with other contexts' work, and its kernels take turns."""

    footprint = Footprint(shared=100 << 20, per_context=50 << 20, per_request=1 << 20)

    def __init__(self, launch_ms=0.5, row_ms=0.03, transfer_ms=0.03, fits=99, seed=0, lengths=None):
        """`lengths` has the share of each length of request. A row's costs grow with it."""
        self.lengths, shares = zip(*(lengths or {1: 1.0}).items(), strict=True)
        self.mix = Mix(shares)
        self.costs, self.fits = (launch_ms / 1000, row_ms / 1000, transfer_ms / 1000), fits
        self.random = np.random.default_rng(seed)
        self.now, self.warmed = 0.0, {}
        # Open-loop runs are so many times slower than the service times promised.
        self.slowdown = 1.0
        # So many of the next open-loop runs have one request that takes a second.
        self.stalls = 0

    def warm(self, contexts, sizes):
        if contexts > self.fits:
            raise BackendError("CUDA reports CUDA_ERROR_OUT_OF_MEMORY.")
        for context in range(contexts):
            self.warmed[context] = set(sizes)

    def serve(self, config, arrivals, late_s=math.inf, most_late=0, kinds=None):
        kinds = kinds or self.mix.draw(len(arrivals), self.random)
        is_dynamic = arrivals[-1] > 0
        sizes = set(range(1, config.max_batch + 1)) if is_dynamic else {config.max_batch}
        assert all(sizes <= self.warmed[context] for context in range(config.contexts))
        launch, row, transfer = (cost * (self.slowdown if is_dynamic else 1) for cost in self.costs)
        free, kernels_free, head, start, late = [0.0] * config.contexts, 0.0, 0, 0.0, 0
        finished, counts, service = [], [], []
        noise = self.random.lognormal(0, 0.02, len(arrivals)).tolist()
        while head < len(arrivals) and late <= most_late:
            most, context = min(head + config.max_batch, len(arrivals)), free.index(min(free))
            due = min(arrivals[head] + config.queue_delay_ms / 1000, arrivals[most - 1])
            other = next((at for at in range(head, most) if kinds[at] != kinds[head]), None)
            if other:
                most, due = other, min(due, arrivals[other])
            start = max(start, free[context], due)
            size = bisect_right(arrivals, start, head, most) - head
            work = size * self.lengths[kinds[head]]
            uploaded = start + transfer * work
            kernels_free = max(uploaded, kernels_free) + (launch + row * work) * noise[head]
            free[context] = kernels_free
            late += bisect_right(arrivals, kernels_free - late_s, head, head + size) - head
            finished.append(kernels_free), counts.append(size), service.append(kernels_free - start)
            head += size
        self.now += min(kernels_free, sum(service) + 0.002 * len(service))
        latencies = np.repeat(finished, counts) - arrivals[:head]
        if is_dynamic and self.stalls:
            latencies[head // 2], self.stalls = 1.0, self.stalls - 1
        return Responses(latencies, np.array(service))
