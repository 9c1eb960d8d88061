"""The process that runs ONNX Runtime. Its arguments are: [--probe FILE] MODEL [PLUGIN ...].

It reads lines of JSON, `[INPUTS, OUTPUTS]`, and answers each with `[STATUS, MESSAGE]`. With a
`Probe` in FILE it prints `opened` instead, and then the index of the first shapes that run.
"""

import errno
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tacticopt.core.arrays.saved_sets import SavedSets, writing_sets
from tacticopt.core.children import become_child
from tacticopt.core.records.tensors import Arrays, Shape, TensorSpec
from tacticopt.core.serial import from_json
from tacticopt.reference.ort_session import open_session

# Statuses. The second comes with ONNX Runtime's message, and the third with an errno.
CANNOT_OPEN = 10
CANNOT_RUN = 11
CANNOT_WRITE = 12
# Written to the parent after each input set, before any message.
SET_DONE = b"\0"
PROBE = "--probe"


@dataclass(frozen=True)
class Probe:
    inputs: tuple[TensorSpec, ...]
    points: tuple[dict[str, Shape], ...]


def _answer(
    opened: Callable[[], Any], inputs: Path, outputs: Path, on_set: Callable[[], object]
) -> tuple[int, str]:
    try:
        session = opened()
    except Exception:  # ONNX Runtime's errors share no base class
        return CANNOT_OPEN, ""
    try:
        with writing_sets(outputs) as writer:
            feed: Arrays = {}
            for arrays in SavedSets(inputs):
                # A set may hold only the inputs in which it differs from the one before.
                feed |= arrays
                writer.add(_run(session, feed))
                on_set()
    except OSError as error:
        return CANNOT_WRITE, str(error.errno or errno.EIO)
    except Exception as error:
        return CANNOT_RUN, os.strerror(errno.ENOMEM) if isinstance(error, MemoryError) else str(
            error
        ) or repr(error)
    return 0, ""


def _serve(model: str, *plugins: str) -> None:
    opened = cache(partial(open_session, Path(model), plugins))
    with os.fdopen(become_child(), "wb") as answers:
        report_set = partial(os.write, answers.fileno(), SET_DONE)
        for line in sys.stdin:
            inputs, outputs = map(Path, json.loads(line))
            answers.write(f"{json.dumps(_answer(opened, inputs, outputs, report_set))}\n".encode())
            answers.flush()


def _probe(file: str, model: str, *plugins: str) -> None:
    # Every search starts this process, and few of them probe.
    from tacticopt.data.resizing import set_at

    answer = become_child()
    probe = from_json(Probe, json.loads(Path(file).read_bytes()))
    session = open_session(Path(model), plugins)
    os.write(answer, b"opened ")
    for index, point in enumerate(probe.points):
        with suppress(Exception):  # ONNX Runtime's errors share no base class
            if any(each.size for each in session.run(None, set_at(point, probe.inputs, None))):
                os.write(answer, str(index).encode())
                return


def _run(session: Any, arrays: Arrays) -> Arrays:
    """Run one input set, dropping sequence and string outputs, which inner tensors may be."""
    names = [output.name for output in session.get_outputs()]
    outputs = zip(names, session.run(names, arrays), strict=True)
    return {n: a for n, a in outputs if isinstance(a, np.ndarray) and not a.dtype.hasobject}


if __name__ == "__main__":
    if sys.argv[1] == PROBE:
        _probe(*sys.argv[2:])
    else:
        _serve(*sys.argv[1:])
    # Skip ONNX Runtime's teardown, which is slow for a large model.
    os._exit(0)
