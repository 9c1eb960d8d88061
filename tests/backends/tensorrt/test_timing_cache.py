"""Merging, against each way in which a TensorRT answers `combine`."""

from types import SimpleNamespace

import pytest

from tacticopt import BackendError
from tacticopt.backends.tensorrt.build.configure import merge_caches
from tacticopt.backends.tensorrt.library import Library


class Cache:
    """`ptrt`, then a letter for each layer and a digit for its tactic."""

    def __init__(self, data, merges, answer):
        self.tactics = dict(zip(data[4::2], data[5::2], strict=True)) if b"!" not in data else {}
        self.merges, self.answer = merges, answer

    def combine(self, other, ignore_mismatch):
        self.tactics = other.tactics | self.tactics if self.merges else self.tactics
        return self.answer

    def serialize(self):
        return b"ptrt" + b"".join(map(bytes, sorted(self.tactics.items())))


@pytest.fixture
def merge(rtx):
    def run(*caches, merges=True, answer=True):
        config = SimpleNamespace(
            create_timing_cache=lambda data: Cache(data, merges, answer),
            set_timing_cache=lambda cache, ignore_mismatch: True,
        )
        builder = SimpleNamespace(create_builder_config=lambda: config)
        return merge_caches(Library("tensorrt", rtx.trt), builder, caches)

    return run


@pytest.mark.parametrize("answer", [True, False])
def test_the_earlier_cache_wins_and_nothing_is_lost(merge, answer):
    assert merge(b"ptrta1b1", b"ptrtb2c2d2", answer=answer) == b"ptrta1b1c2d2"


def test_a_merge_that_did_not_happen_is_refused(merge):
    with pytest.raises(BackendError, match="cannot merge"):
        merge(b"ptrta1b1", b"ptrtb2c2d2", merges=False, answer=False)


@pytest.mark.parametrize("data", [b"my notes", b"ptrt!!"])
def test_what_tensorrt_would_silently_drop_is_refused(merge, data):
    with pytest.raises(BackendError, match="damaged"):
        merge(b"ptrta1", data)
