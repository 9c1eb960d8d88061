"""Subgraph extraction: writes part of a model with its inputs, as a small bug reproducer."""

import shlex
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tacticopt.core.errors import InputError, TacticoptError, suggest
from tacticopt.core.records.knobs import format_settings
from tacticopt.core.records.tensors import Arrays
from tacticopt.diagnose.locate import Locator
from tacticopt.diagnose.profile import Profile
from tacticopt.diagnose.subgraphs import SubgraphExtractor
from tacticopt.diagnose.subjects import DiagnoseOptions, Subject

SLOWEST = "slowest"
WRONG = "wrong"


@dataclass(frozen=True)
class Excerpt:
    folder: Path
    nodes: tuple[str, ...]


def check_destination(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not empty.", "Give --extract a new folder.")


def extract(
    subject: Subject,
    profile: Profile,
    extractor: SubgraphExtractor,
    options: DiagnoseOptions,
    stretch: str,
    folder: Path,
    precision: str | None = None,
) -> Excerpt:
    """Write the subgraph that `stretch` selects: `slowest`, `wrong`, a node, or `FIRST..LAST`."""
    labels = {extractor.label(index): index for index in range(len(extractor.nodes))}
    inputs = subject.for_model(subject.inputs)
    if stretch == WRONG:
        chosen, inputs, why = _wrong_stretch(subject, extractor, options, precision)
    elif stretch == SLOWEST:
        mapped = [layer for layer in profile.layers if layer.nodes]
        if not mapped:
            raise InputError(
                "No layer of this engine can be traced to a node of the model.",
                "Name the nodes with --stretch FIRST..LAST.",
            )
        slowest = max(mapped, key=lambda layer: layer.ms)
        chosen = [labels[name] for name in slowest.nodes]
        why = f"Layer {slowest.name!r} took {profile.share(slowest):.0%} of the time."
    else:
        names = [stretch] if stretch in labels else stretch.split("..")
        for name in names:
            if name not in labels:
                raise InputError(
                    f"The model has no node {name!r}.", suggest(name, (SLOWEST, WRONG, *labels))
                )
        chosen, why = [labels[name] for name in names], "Chosen by name."

    folder.mkdir(parents=True, exist_ok=True)
    feeds, outputs = extractor.extract(chosen, inputs, folder / "model.onnx")
    for name, arrays in (("inputs.npz", feeds), ("reference.npz", outputs)):
        _save_named(folder / name, arrays)
    for position, array in enumerate(feeds.values()):
        (folder / f"input-{position}.bin").write_bytes(array.tobytes())
    nodes = tuple(extractor.label(index) for index in sorted(chosen))
    note = _note(subject, nodes, why, list(feeds), precision)
    (folder / "README.txt").write_text(note, encoding="utf-8")
    return Excerpt(folder, nodes)


def _wrong_stretch(
    subject: Subject, extractor: SubgraphExtractor, options: DiagnoseOptions, precision: str | None
) -> tuple[list[int], Arrays, str]:
    sets = subject.input_sets(options)
    tolerance = subject.require_entry().record.request.tolerance
    departure = Locator.of(subject, extractor, options).locate(sets, tolerance, precision)
    if departure is None:
        raise TacticoptError(
            "No tensor departs from the reference on these inputs, so there is nothing to extract.",
            "Give the inputs that go wrong with --inputs, or a rejected --precision.",
        )
    peaks = [
        np.abs(a[departure.tensor]).max(initial=0)
        for a in extractor.values([departure.tensor], sets)
    ]
    producer = extractor.producer(departure.tensor)
    assert producer is not None
    # Include the consumers, or the tensor would be an output, which an engine may keep in FP32.
    chosen = [producer, *extractor.readers(departure.tensor)]
    return chosen, sets[int(np.argmax(peaks))], departure.finding.evidence


def _save_named(path: Path, arrays: Arrays) -> None:
    """Write an .npz file. np.savez cannot take a tensor that is named `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _note(
    subject: Subject, nodes: Sequence[str], why: str, inputs: Sequence[str], precision: str | None
) -> str:
    settings = {**subject.plan.settings, **({"precision": precision} if precision else {})}
    feeds = ",".join(f"{name}:input-{position}.bin" for position, name in enumerate(inputs))
    lines = [
        f"Nodes: {', '.join(nodes)}",
        f"Why: {why}",
        f"Machine: {subject.runtime.target}",
        f"Settings: {format_settings(settings) or 'unknown'}",
        "",
        "inputs.npz holds what reached these nodes; reference.npz, ONNX Runtime's outputs.",
        "The .bin files are the same inputs as raw bytes. To run the excerpt:",
        "",
        "  tacticopt search model.onnx --inputs inputs.npz",
        f"  trtexec --onnx=model.onnx {shlex.quote(f'--loadInputs={feeds}')}",
    ]
    return "\n".join(lines) + "\n"
