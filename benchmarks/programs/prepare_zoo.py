"""Download the benchmark's trained models, export them to ONNX, and make their real inputs.

Each model gets a folder FOLDER/NAME, which holds:

  model.onnx     the graph, with model.onnx.data where the exporter keeps the weights apart
  inputs/        real inputs: batches as .npz files, or pictures
  torch/         the PyTorch model's config and FP16 weights, where there is such a model

A model whose folder exists is skipped. Delete the folder to prepare it again.
"""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks.zoo import MODELS, Model
from benchmarks.zoo.packages import missing


def install_commands(models: list[Model]) -> list[str]:
    wanted = {
        "pip install": missing(name for model in models for name in model.packages),
        "pip install --no-deps": missing(name for model in models for name in model.data_packages),
    }
    return [f"{command} {' '.join(names)}" for command, names in wanted.items() if names]


def prepare(model: Model, folder: Path) -> None:
    # An interrupted run must not leave a folder that looks finished.
    draft = folder.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        model.prepare(draft)
        draft.replace(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"default: {' '.join(MODELS)}")
    arguments = parser.parse_args()
    names = list(dict.fromkeys(arguments.names or MODELS))
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"no model is named {', '.join(unknown)}. The names are {', '.join(MODELS)}.")
    if arguments.folder.exists() and not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder.")

    pending = [name for name in names if not (arguments.folder / name).is_dir()]
    if commands := install_commands([MODELS[name] for name in pending]):
        sys.exit("\n  ".join(["Some packages are missing. Install them with:", *commands]))
    for name in names:
        folder = arguments.folder / name
        if name in pending:
            prepare(MODELS[name], folder)
        state = "prepared" if name in pending else "already prepared"
        print(f"{name}: {state} in {folder}, {megabytes(folder):.0f} MB", flush=True)
