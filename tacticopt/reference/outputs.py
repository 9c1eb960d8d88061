"""Reference outputs: the model as written, computed by ONNX Runtime with no optimization."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from pathlib import Path

import numpy as np

from tacticopt.core.arrays.packing import without_padding
from tacticopt.core.arrays.saved_sets import SavedSets, load_sets, save_sets
from tacticopt.core.children import Child, how_it_ended, ran_out_of_memory
from tacticopt.core.errors import InputError, MachineError
from tacticopt.core.ort_import import import_onnxruntime
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.tensors import Arrays, TokenMask
from tacticopt.core.text import without_source_lines
from tacticopt.reference import process

# The running processes, by their model and plugins.
_Children = dict[tuple[str, ...], Child]
_kept: ContextVar[_Children] = ContextVar("kept")


def onnx_runtime_title() -> str:
    return f"ONNX Runtime {import_onnxruntime().__version__}"


@contextmanager
def keeping_open() -> Iterator[_Children]:
    """Within this block, all runs of a model share one process, which opens it only once."""
    if (children := _kept.get(None)) is not None:
        yield children
        return
    token = _kept.set(children := {})
    try:
        yield children
    finally:
        _kept.reset(token)
        for child in children.values():
            _stop(child)


def compute_reference(
    path: Path,
    sets: Iterable[Arrays],
    made_up: bool,
    plugins: Sequence[str] = (),
    ignored: TokenMask | None = None,
) -> list[Arrays] | None:
    """The outputs for each input set, or None if ONNX Runtime cannot open this model.

    `ignored` is the mask under `--ignore-padding`.
    """
    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs = Path(folder, "inputs.npz"), Path(folder, "outputs.npz")
        save_sets(inputs, sets)
        has_run = write_reference(path, inputs, outputs, made_up, plugins, ignored=ignored)
        return load_sets(outputs) if has_run else None


def write_reference(
    path: Path,
    inputs: Path,
    outputs: Path,
    made_up: bool,
    plugins: Sequence[str] = (),
    on_set: Callable[[], object] = lambda: None,
    ignored: TokenMask | None = None,
) -> bool:
    """Like `compute_reference`, but streaming from file to file with one set in memory."""
    status, message = _run_process(path, inputs, outputs, *map(Path, plugins), on_set=on_set)
    if status == process.CANNOT_WRITE:
        raise OSError(int(message), os.strerror(int(message)), str(outputs))
    if status == process.CANNOT_RUN:
        raise InputError(
            f"{path.name} does not run on {'made-up' if made_up else 'these'} inputs: "
            + without_source_lines(message),
            "Check the shape options, since tracing may fix a size that is declared open. "
            "Give inputs that the model accepts with --inputs.",
        )
    if ran_out_of_memory(status):
        raise MachineError(
            f"The process that computes the reference outputs {how_it_ended(status)}.",
            "Free some memory, or use smaller shapes.",
        )
    if ignored and status == 0:
        whole = outputs.replace(outputs.with_suffix(".padded.npz"))
        pairs = zip(SavedSets(inputs), SavedSets(whole), strict=True)
        save_sets(outputs, (without_padding(given, found, ignored) for given, found in pairs))
        whole.unlink()
    return status == 0


def reporting(progress: Progress, total: int) -> Callable[[], None]:
    """An `on_set` for `write_reference` that shows its progress."""
    done = count(1)
    return lambda: progress.advance("Computing the reference", next(done), total)


def _run_process(
    model: Path, inputs: Path, outputs: Path, *plugins: Path, on_set: Callable[[], object]
) -> tuple[int, str]:
    """Run in a child process, which isolates crashes, can be interrupted and frees its memory."""
    arguments = tuple(str(each.absolute()) for each in (model, *plugins))
    files = [str(each.absolute()) for each in (inputs, outputs)]
    with keeping_open() as children:
        if arguments not in children:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            children[arguments] = Child(
                process.__name__, arguments, stderr=subprocess.DEVNULL, **pipes
            )
        running = children[arguments].process
        assert running.stdin
        assert running.stdout
        with suppress(BrokenPipeError):
            running.stdin.write(f"{json.dumps(files)}\n".encode())
            running.stdin.flush()
        while (first := running.stdout.read(1)) == process.SET_DONE:
            on_set()
        if (answer := first + running.stdout.readline()).endswith(b"\n"):
            status, message = json.loads(answer)
            return status, message
        running.wait()
        _stop(children.pop(arguments))
        return running.returncode, ""


def _stop(child: Child) -> None:
    child.stop()
    if child.process.stdout:
        child.process.stdout.close()


def check_reference(reference: Sequence[Arrays]) -> list[str]:
    """Return notices about empty or non-finite outputs, and raise if every output is so."""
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
