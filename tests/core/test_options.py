"""The option table agrees with everything that is written beside it."""

import inspect
import shlex
from dataclasses import fields, replace
from pathlib import Path
from typing import get_args

import pytest

import tacticopt
from tacticopt.cli.main import cli
from tacticopt.core.records.commands import search_command
from tacticopt.core.records.options import OPTIONS, keywords_in
from tacticopt.core.records.request import Features, Objective, Request
from tacticopt.data.shapes.resolve import ShapeOptions
from tacticopt.nightly.manifest import SHARED_KEYS
from tacticopt.nightly.staleness import could_answer
from tacticopt.request.resolve import Options
from tacticopt.store.entry import Entry

KEYWORDS = inspect.signature(tacticopt.search).parameters


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.keyword)
def test_an_option_is_a_keyword_a_flag_and_a_manifest_key(option):
    assert KEYWORDS[option.keyword].default == option.default
    assert option.keyword in [each.name for each in cli.commands["search"].params]
    assert (option.in_manifest or [option.keyword])[0] in SHARED_KEYS


def test_no_keyword_or_field_is_missing_from_the_table():
    def names(kind):
        return {each.name for each in fields(kind)}

    assert set(KEYWORDS) - {each.keyword for each in OPTIONS} == {
        "model",
        "store",
        "name",
        "progress",
    }
    assert {each.request_field for each in OPTIONS} - {None} == names(Request) - {
        "gates_sha256",
        "outer_shapes",
    }
    assert set(keywords_in("shapes")) == names(ShapeOptions)
    assert set(keywords_in("request")) == names(Options) - {"shapes", "features", "folder"}
    assert set(keywords_in("features")) == names(Features)
    assert next(o.choices for o in OPTIONS if o.keyword == "objective") == get_args(Objective)


def test_the_repeat_command_asks_for_the_same_entry(tacticopt, model):
    words = ["--dim", "batch=1:2:4", "--serve", "batch=2@3", "--tolerance", "0.03", "--gate", "abs"]
    words += ["--set", "spinning=on", "--max-engine-size", "1MiB", "--objective", "throughput"]
    first = tacticopt(
        "search", model("open_batch"), "--backend", "cpu", "--trials", 1, *words, "--json"
    )
    record = Entry.read(Path(first.json["entry"])).record
    again = tacticopt(*shlex.split(search_command(record, "--backend", "cpu", "--json"))[1:]).json
    assert (again["status"], again["entry"]) == ("cached", first.json["entry"])


@pytest.mark.parametrize(
    ("change", "is_reusable"),
    [
        ({"objective": "p99"}, False),
        ({"plugins_sha256": ("0",)}, False),
        ({"tolerance": 1.0}, True),
    ],
)
def test_the_table_says_which_changes_rule_out_an_engine(tuned, change, is_reusable):
    assert could_answer(tuned.record, replace(tuned.record.request, **change)) == is_reusable
