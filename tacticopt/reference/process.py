"""`python -m` this with a model and its plugins: input sets come in, and its outputs go out."""

import io
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from tacticopt.core.arrays import load_sets, save_sets
from tacticopt.core.children import become_child
from tacticopt.core.tensors import Arrays
from tacticopt.reference.ort_session import open_given_model

# Exit statuses. After the second, what went out is ONNX Runtime's message.
CANNOT_OPEN = 10
CANNOT_RUN = 11
_FATAL_ONLY = 4


def main(model: str, *plugins: str) -> int:
    with os.fdopen(become_child(), "wb") as answer:
        sets = load_sets(io.BytesIO(sys.stdin.buffer.read()))
        try:
            session = _open(model, plugins)
        except Exception:  # its errors share no base class
            return CANNOT_OPEN
        try:
            outputs = [_run(session, arrays) for arrays in sets]
        except Exception as error:
            answer.write((str(error) or repr(error)).encode(errors="replace"))
            return CANNOT_RUN
        save_sets(packed := io.BytesIO(), outputs)
        answer.write(packed.getbuffer())
    return 0


def _open(model: str, plugins: tuple[str, ...]) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL_ONLY
    for plugin in plugins:
        options.register_custom_ops_library(plugin)
    session = partial(
        onnxruntime.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"]
    )
    return open_given_model(Path(model), options, session)


def _run(session: Any, arrays: Arrays) -> Arrays:
    """Without the sequences and strings that a model's inner tensors may be."""
    names = [output.name for output in session.get_outputs()]
    outputs = zip(names, session.run(names, arrays), strict=True)
    return {n: a for n, a in outputs if isinstance(a, np.ndarray) and not a.dtype.hasobject}


if __name__ == "__main__":
    # Without waiting for ONNX Runtime to take a large model apart.
    os._exit(main(*sys.argv[1:]))
