import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.accuracy.choice import Circumstances, choose_gates
from tacticopt.core.arrays.saved_sets import Samples
from tacticopt.core.records.tensors import TensorSpec
from tests.accuracy.outputs import (
    CLASSES,
    compared,
    logits,
    normal,
    passes,
    rounded,
    sigmoid,
    softmax,
    spoken,
    without_some,
)

pytestmark = pytest.mark.filterwarnings("error")


def transcripts(ids):
    return np.array(
        [sorted(row, key=lambda each: each < 0) for row in np.where(ids, ids, -1)[:, ::4]]
    )


FORMS = {
    "logits": logits,
    "probabilities": lambda ids: softmax(logits(ids)),
    "log-probabilities": lambda ids: np.log(softmax(logits(ids))),
    "time first": lambda ids: logits(ids).swapaxes(0, 1),
    "time last": lambda ids: softmax(logits(ids)).swapaxes(1, 2),
    "a height of one": lambda ids: logits(ids).swapaxes(1, 2)[:, :, None],
    "no batch": lambda ids: logits(ids.ravel()),
    "ids": lambda ids: ids.astype("i"),
    "ids, time first": lambda ids: ids.T,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("blank", "lines"), [(0, 20), (CLASSES - 1, 100), (7, 3)])
def test_the_same_text_passes_and_lost_characters_are_counted(form, blank, lines):
    ids = spoken(lines, 48 if lines > 3 else 400, blank)
    characters = np.count_nonzero(ids[:, ::4] != blank)
    for gate in (None, "top1", "ctc"):
        later = compared(form(ids), form(np.roll(ids, 1, axis=1)), gate)
        assert (later.worst.gate, later.worst.error) == ("ctc", 0)
        lossy = compared(form(ids), form(without_some(ids, blank)), gate)
        assert lossy.worst.error == pytest.approx(characters // 10 / characters)
        assert lossy.task.candidate == pytest.approx(1 - lossy.worst.error)
        assert f"character error rate {lossy.worst.error:.2%}" in str(lossy)


def test_a_blank_between_two_equal_characters_counts():
    assert passes(np.array([0, 5, 0, 5, 0, 3]), np.array([5, 5, 0, 5, 3, 0]), "ctc")
    assert not passes(np.array([0, 5, 0, 5, 0, 3]), np.array([0, 5, 5, 5, 0, 3]), "ctc")


def test_lines_may_not_change_places_or_fill_with_noise():
    ids = spoken()
    assert not passes(logits(ids), logits(ids[[1, 0, *range(2, 20)]]))
    noisy = compared(logits(ids), normal((*ids.shape, CLASSES)))
    assert (noisy.worst.error > 1, noisy.task.candidate) == (True, 0)


def test_a_near_tie_is_in_the_figure_and_fails_nothing():
    reference = logits(spoken(2))
    reference[0, 3, 9] = reference[0, 3, 0] - 0.01
    candidate = reference.copy()
    candidate[0, 3, 9] += 0.02
    result = compared(reference, candidate)
    assert (result.passed, result.task.candidate < 0.99) == (True, True)
    assert "1 of them near-ties" in str(result)


@pytest.mark.parametrize("gate", [None, "top1", "ctc"])
def test_with_transcripts_the_error_is_the_rise(gate):
    truth = spoken()
    worse = without_some(truth)
    result = compared(logits(truth), logits(worse), gate, labels=transcripts(truth))
    assert (result.passed, result.task.is_labelled, result.task.reference) == (False, True, 1)
    assert passes(logits(worse), logits(truth), gate, labels=transcripts(truth))
    wrong = compared(logits(truth), logits(worse), gate, labels=transcripts(spoken(seed=1)))
    assert (wrong.passed, "Check that the labels" in " ".join(wrong.notices)) == (False, True)


def test_other_labels_are_refused_unless_folders_made_them():
    outputs, classes = {"y": logits(spoken())}, np.arange(20)
    with pytest.raises(InputError, match="a row of class ids for each sample"):
        compared(outputs, outputs, "ctc", labels=classes)
    samples = [Samples({"class": classes}, tuple(f"{each}/line.png" for each in classes))]
    assert choose_gates({"y": "ctc"}, [outputs], samples).kinds == {"y": "ctc"}


@pytest.mark.parametrize("gate", [None, "ctc"])
def test_with_no_text_l2_judges(gate):
    silence = logits(np.zeros((4, 48), int))
    assert passes(silence, rounded(silence), gate)
    assert not passes(silence, 1.1 * silence, gate)


def test_a_few_characters_in_noise_prove_nothing():
    known = Circumstances(has_made_up_inputs=True)
    for lines, kinds in ((1, {}), (20, {"y": "ctc"})):
        assert choose_gates({"y": "ctc"}, [{"y": logits(spoken(lines))}], (), known).kinds == kinds


def entities():
    tags = spoken()
    begins = np.where(tags[:, ::4], tags[:, ::4] % 14 * 2 + 1, 0).repeat(4, axis=1)
    return np.where(tags, begins + (np.arange(48) % 4 > 0), 0)


def hidden_states():
    states = normal((8, 48, 256), spread=1)
    states[..., 5] += 3
    return states


NOT_TEXT = {
    "entities": logits(entities()),
    "entities' ids": entities(),
    "few tags": logits(spoken() % 9, 9),
    "tags by name": {"ner_logits": logits(spoken())},
    "padded tokens": logits(
        np.where(np.arange(48) < 9, spoken(blank=3).clip(1) + np.arange(48) % 2, 0), 31
    ),
    "a map": logits(spoken(4, 16).repeat(8, axis=0).repeat(8, axis=1)),
    "a map's ids": spoken(4, 16).repeat(8, axis=0).repeat(8, axis=1),
    "a detector's scores": {"scores": logits(spoken()), "deltas": normal((20, 48, 4))},
    "sigmoids": sigmoid(normal((4, 48, CLASSES))),
    "hidden states": hidden_states(),
    "one common class": logits(np.random.default_rng(0).permutation(spoken().ravel())),
}


@pytest.mark.parametrize("outputs", NOT_TEXT.values(), ids=NOT_TEXT)
@pytest.mark.parametrize("gate", [None, "top1"])
def test_other_outputs_are_not_decoded(outputs, gate):
    assert "ctc" not in [each.gate for each in compared(outputs, outputs, gate).outputs]


@pytest.mark.parametrize(
    "known",
    [
        Circumstances(has_made_up_inputs=True),
        Circumstances([TensorSpec("x", "int64", (20, 48))]),
        Circumstances([TensorSpec("input_ids", "int64", (20, 48)), TensorSpec("x", "float32", ())]),
    ],
)
def test_noise_and_tokens_hold_no_text(known):
    reference = [{"y": logits(spoken())}]
    assert choose_gates({}, reference).kinds == {"y": "ctc"}
    assert choose_gates({}, reference, (), known).kinds == {}
