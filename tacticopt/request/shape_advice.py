"""Advice on dynamic sizes that runs: guessed from the graph, and checked with ONNX Runtime."""

import json
import math
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tacticopt.core.children import Child
from tacticopt.core.errors import InputError
from tacticopt.core.files import StrPath, existing_file
from tacticopt.core.records.tensors import ModelInfo, Shape
from tacticopt.core.serial import to_json
from tacticopt.data.shapes.advice import guesses, size_hints
from tacticopt.data.shapes.missing import Guess, MissingSizes
from tacticopt.model.graph import strip_weights
from tacticopt.model.normalize import parse_model
from tacticopt.reference import process

# A refusal is not worth a longer wait, or more memory, than this.
_PATIENCE_S = 20.0
_LARGEST_CHECKED_MODEL = 2 << 30
_MOST_ELEMENTS = 1 << 22


def advise(
    missing_sizes: MissingSizes, path: Path, model: ModelInfo, plugins: Sequence[StrPath]
) -> InputError:
    """The refusal of a request that leaves dimensions unsized, with the best option found."""
    tried, answer = _try(missing_sizes, path, model, plugins)
    if not tried:
        return missing_sizes.error(missing_sizes.missing)
    match answer:
        case [_, index]:
            return missing_sizes.error(tried[int(index)][0])
        case [_]:
            remark = "ONNX Runtime ran it on no sizes that were tried, so those below are a guess."
        case _:
            remark = "The sizes below come from its graph, and were not checked by running it."
    return missing_sizes.error(tried[0][0], remark)


def shapes_that_run(
    path: Path, model: ModelInfo, plugins: Sequence[StrPath]
) -> dict[str, Shape] | None:
    tried, answer = _try(MissingSizes(model.inputs, {}, {}), path, model, plugins)
    return tried[int(answer[1])][1] if answer[1:] else None


def _try(
    missing_sizes: MissingSizes, path: Path, model: ModelInfo, plugins: Sequence[StrPath]
) -> tuple[list[tuple[Guess, dict[str, Shape]]], list[bytes]]:
    """The guesses with their shapes, and the words that the probe printed for them."""
    graph = parse_model(path.read_bytes(), path)
    strip_weights(graph)
    tried = list(
        _affordable(missing_sizes, guesses(missing_sizes, size_hints(graph, model.inputs)))
    )
    if not tried or model.size_bytes > _LARGEST_CHECKED_MODEL:
        return tried, []
    probe = process.Probe(model.inputs, tuple(point for _, point in tried))
    return tried, _run(probe, path, [existing_file(each, "plugin library") for each in plugins])


def _affordable(
    missing_sizes: MissingSizes, candidates: Iterable[Guess]
) -> Iterator[tuple[Guess, dict[str, Shape]]]:
    """Each guess with its optimum shapes, unless they are far larger than the first guess's."""
    limit = None
    for guess in candidates:
        # A formula may have no result at these sizes.
        with suppress(InputError):
            point = {name: each.opt for name, each in missing_sizes.ranges(guess).items()}
            elements = sum(map(math.prod, point.values()))
            limit = limit or max(2 * elements, _MOST_ELEMENTS)
            if elements <= limit:
                yield guess, point


def _run(probe: process.Probe, model: Path, plugins: Sequence[Path]) -> list[bytes]:
    """Run in a child process, since sizes that do not fit can crash ONNX Runtime."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "probe.json")
        file.write_text(json.dumps(to_json(probe)), encoding="utf-8")
        paths = [str(each.absolute()) for each in (file, model, *plugins)]
        child = Child(process.__name__, [process.PROBE, *paths], **pipes)
        try:
            printed: bytes | None = child.process.communicate(timeout=_PATIENCE_S)[0]
        except subprocess.TimeoutExpired:
            printed = None
        finally:
            child.stop()
    return (printed or b"").split()
