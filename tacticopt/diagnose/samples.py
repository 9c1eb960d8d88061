"""Every sample of a bench as a file, for other tools to plot."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path

from tacticopt.core.files import write_atomically
from tacticopt.diagnose.bench import Bench, lane_name

_COLUMNS = ("lane", "engine", "phase", "load", "at_s", "device_ms", "host_ms", "wall_ms")


def export_samples(result: Bench, path: Path) -> None:
    """One row a launch: JSON if the file's name says so, and otherwise CSV."""
    text = io.StringIO()
    if path.suffix.lower() == ".json":
        json.dump([dict(zip(_COLUMNS, row, strict=True)) for row in _rows(result)], text)
    else:
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(_COLUMNS)
        writer.writerows(_rows(result))
    write_atomically(path, text.getvalue().encode())


def _rows(result: Bench) -> Iterator[tuple[object, ...]]:
    for index, engine in enumerate(result.engines):
        lane = lane_name(index)
        if series := result.series.get(lane):
            for row in zip(*(column.round(6).tolist() for column in series.columns), strict=True):
                yield lane, engine.label, "watch", None, *row
        for load, samples in enumerate(result.race.lanes[lane].samples):
            for sample in samples:
                yield lane, engine.label, "race", load, None, sample, None, None
