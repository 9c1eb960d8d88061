"""Models for the contract test. Every rewrite must match at least one of them."""

from tests import cases
from tests.networks import residual_network


def residual(rng):
    return residual_network()


def attention(rng):
    return cases.attention(rng, "from the input")


ALL = (residual, attention)
