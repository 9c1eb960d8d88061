import numpy as np
import pytest

from tests.rewrites.examples import Graph


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def g(rng):
    return Graph(rng)
