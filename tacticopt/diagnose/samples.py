"""Exports every sample of `bench` as CSV or JSON, for other tools to plot."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path

from tacticopt.core.files import write_atomically
from tacticopt.diagnose.bench import Bench, lane_name

# `lane` is the engine's label in the race (A, B, ...). `phase` is `watch` for the time series, or
# `race`. `load` numbers the race's fresh loads of the engine.
_COLUMNS = ("lane", "engine", "phase", "load", "at_s", "device_ms", "host_ms", "wall_ms")


def export_samples(result: Bench, path: Path) -> None:
    """Write one row per launch: as JSON if the suffix is .json, and otherwise as CSV."""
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
