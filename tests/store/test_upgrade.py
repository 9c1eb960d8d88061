from dataclasses import replace

import pytest

from tacticopt.core.records.recipe import PLAIN_QDQ, QdqForm
from tacticopt.core.records.record import Build, Record
from tacticopt.core.records.request import Served
from tacticopt.core.serial import from_json, to_json
from tacticopt.store.upgrade import upgraded
from tests.conftest import remade
from tests.report.records import full_record

WEAK_FP8 = {"precision": "fp8+fp16", "strongly_typed": False}


def written_by(release, backend="tensorrt", version="10.16.0", settings=(), method=None):
    record = full_record()
    served = tuple(Served({"x": (size, 16)}, 0.5) for size in (1, 4))
    settings = {"precision": "fp16", "profiles": "exact", **dict(settings)}
    return remade(
        record,
        request=replace(record.request, served=served),
        target=replace(record.target, backend=backend, version=version),
        outcome=replace(record.outcome, settings=settings),
        environment={"tacticopt": release},
        calibration_method=method,
    )


def read_without_build(record):
    stored = {key: value for key, value in to_json(record).items() if key != "build"}
    return from_json(Record, upgraded(Record, stored))


@pytest.mark.parametrize(
    ("backend", "version", "settings", "is_strong", "form"),
    [
        ("tensorrt", "8.5.3.1", {}, False, PLAIN_QDQ),
        ("tensorrt", "10.16.0", {"strongly_typed": False}, False, QdqForm(True)),
        ("tensorrt", "10.16.0", {"strongly_typed": True}, True, QdqForm(True)),
        ("tensorrt", "10.16.0", WEAK_FP8, True, QdqForm(True)),
        ("tensorrt", "11.0.0", {}, True, QdqForm(True)),
        ("tensorrt-rtx", "1.4.0", {}, True, QdqForm(True, True)),
    ],
)
def test_the_second_release_gets_what_it_built(backend, version, settings, is_strong, form):
    record = written_by("0.2.0", backend, version, settings, "max calibration")
    assert read_without_build(record).build == Build(record.build.profiles, is_strong, form)


def test_the_first_release_built_fp8_weakly_typed_in_the_plain_form():
    build = read_without_build(written_by("0.1.0", settings={"precision": "fp8+fp16"})).build
    assert (build.is_strongly_typed, build.qdq_form) == (False, PLAIN_QDQ)


def test_a_renewed_description_of_the_model_changes_no_profile():
    record = written_by("0.1.0")
    refiled = replace(record, model=replace(record.model, rewrites={"tanh_gelu": True}))
    first, again = read_without_build(record), read_without_build(refiled)
    assert first.build.profiles == again.build.profiles != record.build.profiles
    assert again.model == refiled.model


def test_a_record_of_today_is_left_alone():
    stored = to_json(written_by("0.1.0"))
    assert upgraded(Record, stored) == stored
