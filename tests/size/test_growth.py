"""Work grows no faster than what it is done on. Calls and bytes are counted, never seconds."""

import cProfile
import io
import pstats
import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import pytest
from rich.console import Console

import tacticopt
from tacticopt.model.reading import read_model
from tacticopt.report.console import print_table
from tacticopt.report.inventory import print_inventory, print_long_table
from tacticopt.rewrites.precision.convert import convert_model
from tacticopt.store import documents
from tacticopt.store.lookup import take_inventory
from tests import cases
from tests.cases import constant, node, value
from tests.conftest import run_python


def calls(work, *arguments):
    profile = cProfile.Profile()
    profile.runcall(work, *arguments)
    return pstats.Stats(profile).total_calls


def blocks(count):
    """As exporters write them: Constant nodes, shape arithmetic, and one weight used by all."""
    nodes = []
    for n in range(count):
        nodes += [
            node("Constant", [], f"b{n}", value=constant("", np.full(16, 0.01))),
            node("MatMul", [f"t{n}", "w"], f"product{n}"),
            node("Add", [f"product{n}", f"b{n}"], f"sum{n}"),
            node("Shape", [f"t{n}"], f"shape{n}"),
            node("Reshape", [f"sum{n}", f"shape{n}"], f"t{n + 1}"),
        ]
    ends = [value("t0", ["batch", 16])], [value(f"t{count}", ["batch", 16])]
    return cases.model(nodes, *ends, [constant("w", np.eye(16))])


def convert(path):
    convert_model(path, path.with_name("half.onnx"), "fp16")


@pytest.mark.parametrize("work", [read_model, convert])
def test_ten_times_the_nodes_take_ten_times_the_calls(work, tmp_path):
    counts = []
    for count in (400, 4000):
        onnx.save(blocks(count // 5), tmp_path / "m.onnx")
        work(tmp_path / "m.onnx")
        counts.append(calls(work, tmp_path / "m.onnx"))
    assert 5 < counts[1] / counts[0] < 10.5


@pytest.mark.parametrize(("tensors", "most"), [(1, 2), (16, 0.15)])
def test_a_conversion_holds_one_external_tensor_at_a_time(tensors, most, tmp_path):
    nodes = [node("MatMul", [f"t{n}", f"w{n}"], f"t{n + 1}") for n in range(tensors)]
    weights = [constant(f"w{n}", np.eye(1024)) for n in range(tensors)]
    proto = cases.model(nodes, [value("t0", [1, 1024])], [value(f"t{tensors}", [1, 1024])], weights)
    size = (tmp_path / "m.data").write_bytes(cases.detach_weights(proto, "m.data"))
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    tracemalloc.start()
    try:
        convert(tmp_path / "m.onnx")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size / tensors <= peak < 1.05 * most * size


def test_loading_reads_its_own_documents_and_listing_reads_no_record(tuned, monkeypatch):
    for number in range(1, 6):
        checksum = str(number) * 64
        other = replace(tuned.record.model, sha256=checksum, file_sha256=checksum)
        tuned.add(f"n{number}", model=other)
    read, parse = [], documents.parse_document
    monkeypatch.setattr(documents, "parse_document", lambda *a: read.append(a[2]) or parse(*a))
    for reference in ("demo", tuned.model):
        tacticopt.load(reference, tuned.store.root).close()
    assert len(read) == 4
    read.clear()
    assert len(take_inventory(tuned.store)) == 6
    assert (len(read), [path for path in read if "record" in path]) == (12, [])


def test_a_long_list_takes_few_calls_for_each_entry(tuned):
    console = Console(file=io.StringIO(), width=200)
    items = take_inventory(tuned.store) * 1000
    assert calls(print_inventory, console, tuned.store.root, items) < 300 * len(items)
    assert console.file.getvalue().count("demo") == 1000


def test_a_long_table_looks_like_a_short_one():
    outputs = []
    for printer in (print_table, print_long_table):
        console = Console(file=io.StringIO(), width=200)
        printer(console, ("A", ">Time", "C"), [("名前", 1, ""), ("[b]\x1b", "1.5 ms", "c")])
        outputs.append(console.file.getvalue())
    assert outputs[0] == outputs[1]


def test_a_list_imports_no_numpy(tuned):
    done = run_python("-X", "importtime", "-m", "tacticopt", "list", "--store", tuned.store.root)
    assert "tacticopt.store.lookup" in done.stderr
    assert "numpy" not in done.stderr
