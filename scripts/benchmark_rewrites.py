"""What each graph rewrite is worth, from pairs of trials that differ in that rewrite alone.

Usage: python scripts/benchmark_rewrites.py FOLDER NAME [NAME ...] [--trials N]

This goes on with the searches that benchmark_zoo.py left in FOLDER, since a search with builds to
spare takes the rewrites apart by itself. The gains are ratios of screening times.
"""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path

from benchmark_zoo import search_options

from tacticopt.core.record import Record
from tacticopt.rewrites.registry import REWRITES
from tacticopt.store.entry import Entry


def gains(record: Record) -> dict[str, float]:
    """Of several pairs, the one that has the fastest engine counts."""
    timed = [(min(t.screening_ms.values()), t) for t in record.trials if t.screening_ms]
    pairs = sorted(itertools.permutations(timed, 2), key=lambda pair: min(ms for ms, _ in pair))
    names, found = {rewrite.knob for rewrite in REWRITES}, {}
    for (off_ms, off), (on_ms, on) in pairs:
        changed = [name for name, value in on.settings.items() if value != off.settings[name]]
        is_pair = len(changed) == 1 and on.recipe == off.recipe
        if is_pair and changed[0] in names and on.settings[changed[0]]:
            found.setdefault(changed[0], off_ms / on_ms)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--trials", type=int, default=13)
    arguments = parser.parse_args()
    folder = arguments.folder
    for name in arguments.names:
        words = ["search", folder / name / "model.onnx", *search_options(folder, name)]
        words += ["--trials", arguments.trials, "--store", folder / "engines", "--json"]
        answer = subprocess.check_output([sys.executable, "-m", "tacticopt", *map(str, words)])
        found = gains(Entry.read(Path(json.loads(answer)["entry"])).record)
        print(f"{name}:", ", ".join(f"{knob} {gain:.3f}x" for knob, gain in found.items()))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
