"""The process that runs ONNX Runtime. Its arguments are: MODEL [PLUGIN ...].

It reads lines of JSON, `[INPUTS, OUTPUTS]`, and answers each with `[STATUS, MESSAGE]`.
"""

import errno
import json
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from tacticopt.core.children import become_child
from tacticopt.core.saved_sets import SavedSets, writing_sets
from tacticopt.core.tensors import Arrays
from tacticopt.reference.ort_session import open_given_model

# Statuses. The second comes with ONNX Runtime's message, and the third with an errno.
CANNOT_OPEN = 10
CANNOT_RUN = 11
CANNOT_WRITE = 12
# Written to the parent after each input set, before any message.
SET_DONE = b"\0"
_FATAL_ONLY = 4


def run_model(
    model: Path, inputs: Path, outputs: Path, *plugins: Path, on_set: Callable[[], object]
) -> tuple[int, str]:
    """The status, and its message."""
    return _answer(partial(_open, model, plugins), inputs, outputs, on_set)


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


def main(model: str, *plugins: str) -> None:
    opened = cache(partial(_open, Path(model), tuple(map(Path, plugins))))
    with os.fdopen(become_child(), "wb") as answers:
        report_set = partial(os.write, answers.fileno(), SET_DONE)
        for line in sys.stdin:
            inputs, outputs = map(Path, json.loads(line))
            answers.write(f"{json.dumps(_answer(opened, inputs, outputs, report_set))}\n".encode())
            answers.flush()
    # Skip ONNX Runtime's teardown, which is slow for a large model.
    os._exit(0)


def _open(model: Path, plugins: tuple[Path, ...]) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL_ONLY
    for plugin in plugins:
        options.register_custom_ops_library(str(plugin))
    session = partial(
        onnxruntime.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"]
    )
    return open_given_model(model, options, session)


def _run(session: Any, arrays: Arrays) -> Arrays:
    """Run one input set, dropping sequence and string outputs, which inner tensors may be."""
    names = [output.name for output in session.get_outputs()]
    outputs = zip(names, session.run(names, arrays), strict=True)
    return {n: a for n, a in outputs if isinstance(a, np.ndarray) and not a.dtype.hasobject}


if __name__ == "__main__":
    main(*sys.argv[1:])
