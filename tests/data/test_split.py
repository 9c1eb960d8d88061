"""Selection and held-out samples both have every class in its proportion."""

from itertools import accumulate, pairwise

import numpy as np
import pytest

from tacticopt.data.split import Split, stratified_parts


@pytest.mark.parametrize("batch", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("counts", [[50, 50], [25] * 4, [40] * 3, [20] * 10, [160, 40]], ids=str)
def test_without_calibration_each_half_has_the_classes_in_proportion(batch, counts):
    classes = np.random.default_rng(0).permutation(np.repeat(range(len(counts)), counts))
    parts = [np.split(p, range(batch, len(p), batch)) for p in stratified_parts(classes, batch)]
    batches, ends = [each for part in parts for each in part], accumulate([0, *map(len, parts)])
    split = Split(*(range(*pair) for pair in pairwise(ends))).without_calibration()
    assert sorted([*split.selection, *split.held_out]) == list(range(len(batches)))
    for half in (split.selection, split.held_out):
        own = classes[np.concatenate([batches[index] for index in half])]
        expected = np.array(counts) * len(own) / len(classes)
        # The calibration batches hold uneven classes in equal shares, and are handed out whole.
        slack = 2 if len(set(counts)) == 1 else 1 + batch
        assert np.abs(np.bincount(own, minlength=len(counts)) - expected).max() <= slack


def test_batches_that_are_sorted_by_class_are_still_dealt_in_turn():
    split = Split.interleaved(8).without_calibration()
    assert (split.selection, split.held_out) == ([0, 2, 4, 6], [1, 3, 5, 7])
