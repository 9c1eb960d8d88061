"""Reference outputs: the model as written, computed by ONNX Runtime with no optimization."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from tacticopt.core.errors import InputError
from tacticopt.core.tensors import Arrays

ONNX_RUNTIME = f"ONNX Runtime {onnxruntime.__version__}"
_FATAL_ONLY = 4


def compute_reference(
    path: Path, sets: Sequence[Arrays], made_up: bool, plugins: Sequence[str] = ()
) -> list[Arrays] | None:
    """The outputs for each input set, or None if ONNX Runtime cannot open this model."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL_ONLY
    try:
        for plugin in plugins:
            options.register_custom_ops_library(plugin)
        session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    except Exception:  # its errors share no base class
        return None
    names = [output.name for output in session.get_outputs()]
    try:
        return [dict(zip(names, session.run(names, arrays), strict=True)) for arrays in sets]
    except Exception as error:
        raise InputError(
            f"{path.name} does not run on {'made-up' if made_up else 'these'} inputs: {error}",
            "Check the shape options, and give inputs that the model accepts with --inputs.",
        ) from error


def check_reference(reference: Sequence[Arrays]) -> list[str]:
    """Notices about outputs that give the gate nothing to judge; an error if none does."""
    blank = [
        name
        for name in reference[0]
        if not any(np.isfinite(outputs[name]).any() for outputs in reference)
    ]
    if len(blank) == len(reference[0]):
        raise InputError(
            "On these inputs the model's outputs are empty or hold no finite number, "
            "so accuracy cannot be judged.",
            "Give inputs like those that it will see with --inputs.",
        )
    return [
        f"Output {name!r} is empty or not finite on these inputs, so it is hardly checked."
        for name in blank
    ]
