import math

import numpy as np
import pytest

from tacticopt.accuracy.jumps import ErrorFlow, tensor_error


@pytest.mark.parametrize(
    ("reference", "found", "error"),
    [
        ([3, 4], [3, 4.5], 0.1),
        ([3, 4, -3e38, -np.inf], [3, 4, -2e4, -2e4], 0),
        ([3, 4], [3, np.nan], math.inf),
        ([3, 4], [3], math.inf),
    ],
)
def test_an_error_leaves_masks_out(reference, found, error):
    assert tensor_error(np.float32(reference), np.float32(found)) == pytest.approx(error)


@pytest.mark.parametrize(
    ("errors", "jumps"),
    [
        ([0.001, 0.002, 0.3, 0.2], ["2"]),
        ([0.001, 0.05, 0.04, math.inf], ["1", "3"]),
        # A tensor near zero, whose error is gone in the next.
        ([0.001, 0.5, 0.002, 0.1], ["3"]),
        # The first layer's rounding is no jump from the input's 0.
        ([0.001, 0.0012, 0.0014, 0.0016], []),
    ],
)
def test_a_jump_is_sudden_and_lasts(errors, jumps):
    sources = {str(at): [str(at - 1)] if at else [] for at in range(len(errors))}
    assert ErrorFlow(dict(zip(sources, errors, strict=True)), sources).jumps(0.01, 5e-4) == jumps
