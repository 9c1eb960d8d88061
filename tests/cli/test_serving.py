"""An entry for a mix of shapes, through the real commands on the CPU."""

import shlex
from pathlib import Path

from tacticopt.core.records.commands import search_command
from tacticopt.store.entry import Entry

CPU = ("--backend", "cpu")


def test_a_mix_is_searched_shown_reproduced_and_raced(tacticopt, model, tuned):
    words = ["search", model("open_batch"), *CPU, "--trials", 1, "--seed", 7, "--name", "mix"]
    words += ["--serve", "batch=2@3", "--serve", "x:16x16", "--objective", "throughput"]
    words += ["--min-shapes", "x:1x16", "--opt-shapes", "x:2x16", "--max-shapes", "x:32x16"]
    words += ["--max-engine-size", "1MiB", "--max-memory", "1GiB", "--no-cuda-graph"]
    done = tacticopt(*words, "--json")
    found = done.json
    assert "--max-memory has no effect" in done.stderr
    assert [(each["shapes"], each["weight"]) for each in found["served"]] == [
        ({"x": [2, 16]}, 0.75),
        ({"x": [16, 16]}, 0.25),
    ]
    assert (found["objective"], found["effort"]["seed"]) == ("throughput", 7)
    assert found["engine_bytes"] == Path(found["engine"]).stat().st_size
    assert "ms at x:16x16, 25% of calls" in tacticopt("show", "mix").stdout

    _, *again = shlex.split(search_command(Entry.read(Path(found["entry"])).record))
    assert tacticopt(*again, *CPU, "--json").json["status"] == "cached"

    raced = tacticopt("bench", "mix", "mix", "--objective", "throughput", "--cuda-graph")
    assert "weighted mix" in raced.stderr
    assert "--shapes" in tacticopt("bench", "mix", tuned.entry, status=2).stderr
    assert tacticopt("bench", "mix", tuned.entry, "--shapes", "x:4x16", "--json").json["verdict"]
