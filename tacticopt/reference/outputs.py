"""Reference outputs: the model as written, computed by ONNX Runtime with no optimization."""

import io
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from tacticopt.core.arrays import load_sets, save_sets
from tacticopt.core.children import Child, how_it_ended, ran_out_of_memory
from tacticopt.core.errors import InputError, MachineError
from tacticopt.core.tensors import Arrays
from tacticopt.core.text import without_source_lines
from tacticopt.reference import process

ONNX_RUNTIME = f"ONNX Runtime {onnxruntime.__version__}"


def compute_reference(
    path: Path, sets: Sequence[Arrays], made_up: bool, plugins: Sequence[str] = ()
) -> list[Arrays] | None:
    """The outputs for each input set, or None if ONNX Runtime cannot open this model.

    In a process of its own, which may crash, can be interrupted, and gives its memory back.
    """
    save_sets(inputs := io.BytesIO(), sets)
    arguments = [str(each.absolute()) for each in (path, *map(Path, plugins))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    child = Child(process.__name__, arguments, **pipes)
    try:
        outputs, _ = child.process.communicate(inputs.getvalue())
    finally:
        child.stop()
    status = child.process.returncode
    if status == 0:
        return load_sets(io.BytesIO(outputs))
    if status == process.CANNOT_RUN:
        raise InputError(
            f"{path.name} does not run on {'made-up' if made_up else 'these'} inputs: "
            + without_source_lines(outputs.decode(errors="replace")),
            "Check the shape options, since tracing may fix a size that is declared open. "
            "Give inputs that the model accepts with --inputs.",
        )
    if ran_out_of_memory(status):
        raise MachineError(
            f"The process that computes the reference outputs {how_it_ended(status)}.",
            "Free some memory, or use smaller shapes.",
        )
    return None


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
