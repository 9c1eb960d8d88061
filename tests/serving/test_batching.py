"""Requests are joined only on the reference's word."""

from dataclasses import replace

import pytest

from tacticopt.backends.choice import BackendChoice
from tacticopt.core.records.serving import Goal, max_batch_size, why_unbatched
from tacticopt.export.triton_config import TritonConfig
from tacticopt.serving.job import EntryPlanning
from tacticopt.tuning.stored import with_dimensions
from tests.serving.plans import made_up_plan


def limit_of(entry):
    return max_batch_size(entry.record, entry.checked_sets()[1])


@pytest.mark.parametrize("plan", [None, made_up_plan()])
def test_an_axis_that_is_no_batch_is_neither_planned_nor_exported_as_one(tuned, plan):
    (batch,) = tuned.record.dimensions
    entry = tuned.add(dimensions=(replace(batch, objection="its rows are steps"),))
    assert not EntryPlanning(entry, Goal(5), 1).job.is_batched
    config = TritonConfig(entry, "demo", {"": "model.onnx"}, plan).settings
    assert "max_batch_size: 0\n" in config
    assert "dynamic_batching" not in config
    assert "batch is no batch: its rows are steps" in why_unbatched(entry.record)


@pytest.mark.usefixtures("reference_in_process")
def test_an_entry_without_an_answer_is_batched_only_once_its_model_was_asked(tuned):
    entry = tuned.add(dimensions=None)
    assert (limit_of(entry), limit_of(with_dimensions(entry))) == (0, 8)
    orphan = with_dimensions(tuned.add(dimensions=None, model_path="gone.onnx"))
    assert limit_of(orphan) == 0
    assert "--force" in why_unbatched(orphan.record)


def test_where_the_model_is_gone_the_engine_is_asked(tuned):
    orphan = tuned.add(dimensions=None, model_path="gone.onnx")
    assert limit_of(with_dimensions(orphan, BackendChoice("cpu"))) == 8
