"""What counts as evidence in a search: distinct samples, and the files that a gate reads."""

import os
import shlex

import numpy as np
import onnx
import pytest

from tacticopt import NoAccurateEngineError
from tacticopt.accuracy.gate import Gate
from tacticopt.accuracy.gate_files import GateFiles
from tacticopt.core.records.commands import search_command
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import ShapeRange, TensorSpec
from tacticopt.core.user_code import code_sha256
from tacticopt.data.dataset import ArrayDataset, Batch
from tacticopt.data.validation_sets import ValidationSets
from tests.accuracy.outputs import logits, normal, spoken

SPECS = [TensorSpec("x", "float32", ("batch", 16))]
SAMPLES = normal((64, 16))


def saved(graph, folder):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g {graph}')
    onnx.save(model, path := folder / "own.onnx")
    return path


@pytest.fixture
def two_heads(tmp_path):
    graph = "(float[8,16] x) => (float[8,16] a, float[8,16] b) { a = Softmax(x)  b = Neg(x) }"
    return saved(graph, tmp_path)


def test_a_recognizer_gets_its_character_error_rate_only_on_real_inputs(search, noisy, tmp_path):
    graph = "(float[4,48,30] x) => (float[4,48,30] y) { y = Softmax(x) }"
    path = saved(graph, tmp_path)
    record = search(noisy(), path=path, inputs={"x": logits(spoken(16))}, trials=1).record
    assert (record.gates, record.task.is_held_out, record.task.samples) == ({"y": "ctc"}, True, 8)
    assert "character error rate 0.00%" in str(record.accuracy)
    assert search(noisy(), path=path, trials=1).record.gates == {}


def sets_of(tmp_path, samples, lowest=8, highest=8, **request):
    dataset = ArrayDataset(lambda: [Batch({"x": x}) for x in samples.reshape(-1, 8, 16)], SPECS)
    shapes = {"x": ShapeRange((lowest, 16), (8, 16), (highest, 16))}
    return ValidationSets(tmp_path / "in.npz", dataset, SPECS, Request(shapes, **request))


@pytest.mark.parametrize("is_labelled", [False, True])
def test_copies_neither_count_as_held_out_nor_narrow_the_interval(
    search, noisy, two_heads, is_labelled
):
    x = SAMPLES[np.random.default_rng(0).permutation(800) % 6]
    inputs = [{"x": x} | ({"labels": x.argmax(axis=1)} if is_labelled else {})]
    task = search(noisy(), path=two_heads, inputs=inputs, gates="a=top1", trials=1).record.task
    assert task.samples < 6 if task.is_held_out else task.samples <= 6
    assert task.low < -0.3


def test_a_copy_is_still_judged_in_its_place(tmp_path):
    sets = sets_of(tmp_path, SAMPLES[np.arange(32) % 3])
    reference = [{"y": each["x"]} for each in sets.all]
    candidate = [{"y": np.r_[each["y"][:7], -each["y"][7:]]} for each in reference]
    gate = Gate([TensorSpec("y", "float32", ())], {"y": "top1"}, 0.01)
    result = gate.judge(reference, candidate, sets.samples(range(4)))
    assert (result.passed, result.task.samples) == (False, 3)


def test_copies_of_one_sample_do_not_dilute_the_loss_of_others(tmp_path):
    sets = sets_of(tmp_path, SAMPLES[np.minimum(np.arange(400), 15)])
    reference = [{"y": each["x"]} for each in sets.all]
    candidate = [{"y": np.r_[-SAMPLES[:2], SAMPLES[2:8]]}, *reference[1:]]
    gate = Gate([TensorSpec("y", "float32", ())], {"y": "top1"}, 0.01)
    assert gate.judge(reference, candidate, sets.samples(range(50))).worst.error > 0.1


def test_the_held_out_part_keeps_only_what_no_other_has(tmp_path):
    sets = sets_of(tmp_path, SAMPLES[[*range(16), *range(12, 28)]])
    assert sets.split.held_out == [1, 3]
    assert [each.copies for each in sets.samples(range(4))] == [(), (4, 5, 6, 7), (), ()]
    assert {each.copies for each in sets_of(tmp_path, SAMPLES).samples(range(8))} == {None}


def test_a_task_gate_gets_a_batchs_samples_at_the_smallest_shape(tmp_path):
    sets = sets_of(tmp_path, SAMPLES, 1, 32, gates={"y": "top1"})
    *singles, tiled = (each["x"] for each in sets.all.select(sets.resized))
    np.testing.assert_equal(np.concatenate(singles), SAMPLES[-8:])
    (samples,) = sets.samples(sets.resized[-1:])
    assert (len(tiled), len(samples.copies)) == (32, 24)
    for gates in ({}, {"y": "top1", "z": "own:gate"}):
        assert len(sets_of(tmp_path, SAMPLES, 1, 32, gates=gates).resized) == 2


@pytest.mark.parametrize(
    ("gates", "judged"), [(["top1"], ["a"]), (["a=top1", "b=top1"], ["a", "b"])]
)
def test_a_repeated_command_judges_the_same_outputs(search, noisy, two_heads, gates, judged):
    record = search(noisy(), path=two_heads, inputs={"x": SAMPLES}, gates=gates, trials=1).record
    words = shlex.split(search_command(record))
    assert list(record.gates) == judged
    assert [words[at + 1] for at, word in enumerate(words) if word == "--gate"] == gates


def test_a_gate_judges_again_when_a_file_that_it_reads_has_changed(search, noisy, tmp_path):
    folder = str(tmp_path)

    def gate(reference, candidate):
        with open(f"{folder}/calls.log", "a") as log:  # noqa: PTH123
            log.write("called\n")
        return bool(np.abs(candidate - reference).max() <= np.loadtxt(f"{folder}/limit.txt"))

    def searched(limit):
        (tmp_path / "limit.txt").write_text(limit)
        return search(noisy(), gates=gate, trials=1).status

    assert [searched(limit) for limit in ("9", "9", "8", "9")] == ["tuned", "cached"] * 2
    with pytest.raises(NoAccurateEngineError):
        searched("-1")


def test_a_file_that_appears_counts_and_one_that_the_gate_writes_does_not(tmp_path):
    own, absent = tmp_path / "cache", tmp_path / "override"

    def gate():
        own.write_text("1")
        return own.read_text() + absent.read_text()

    files = GateFiles(tmp_path / "ledger.json")
    with pytest.raises(FileNotFoundError):
        files.watching(gate)()
    own.write_text("2")
    assert not files.changed()
    absent.touch()
    assert list(files.changed()) == [str(absent)]


def test_a_variable_of_the_environment_is_part_of_a_gates_code(monkeypatch):

    def gate(reference, candidate):
        return float(os.environ.get("GATE_LIMIT", "1"))

    before = code_sha256(gate, "<callable>:gate")
    monkeypatch.setenv("ANOTHER", "1")
    assert code_sha256(gate, "<callable>:gate") == before
    monkeypatch.setenv("GATE_LIMIT", "2")
    assert code_sha256(gate, "<callable>:gate") != before
