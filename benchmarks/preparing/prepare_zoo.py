"""Export the benchmark's models to ONNX, and make their inputs.

The trained models are downloaded. The groups `wide` and `aside` need no network.

Each model gets a folder FOLDER/NAME, which holds:

  model.onnx     the graph, with model.onnx.data where the exporter keeps the weights apart
  inputs/        batches as .npz files, or pictures
  torch/         the PyTorch model's config and FP16 weights, where there is such a model

A model whose folder exists is skipped. Delete the folder to prepare it again.
"""

import argparse
import os
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.zoo import MODELS, Model, select
from benchmarks.zoo.packages import missing


def install_commands(models: list[Model]) -> list[str]:
    wanted = {
        "pip install": missing(name for model in models for name in model.packages),
        "pip install --no-deps": missing(name for model in models for name in model.data_packages),
    }
    return [f"{command} {' '.join(names)}" for command, names in wanted.items() if names]


def prepare(name: str, folder: Path) -> None:
    # An interrupted run must not leave a folder that looks finished.
    draft = folder.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        MODELS[name].prepare(draft)
        draft.replace(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def prepare_apart(name: str, folder: Path) -> bool:
    """In a process of its own, so that one model's crash costs no other."""
    started, state = time.perf_counter(), "already prepared"
    if not folder.is_dir():
        try:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                process.submit(prepare, name, folder).result()
        except (Exception, SystemExit) as error:  # The exporters' errors share no base class.
            print(f"{name}: failed. {error.__cause__ or error}")
            return False
        state = f"prepared in {time.perf_counter() - started:.0f} s"
    print(f"{name}: {state}, {megabytes(folder):.0f} MB in {folder}")
    return True


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("names", metavar="NAME_OR_GROUP", nargs="*", help="default: all")
    parser.add_argument("--jobs", type=int, default=1, help="models to prepare at once")
    arguments = parser.parse_intermixed_args()
    folder, jobs = arguments.folder, max(arguments.jobs, 1)
    try:
        models = select(arguments.names or MODELS)
    except ValueError as error:
        parser.error(str(error))
    if folder.exists() and not folder.is_dir():
        parser.error(f"{folder} is not a folder.")
    if commands := install_commands([each for each in models if not (folder / each.name).is_dir()]):
        sys.exit("\n  ".join(["Some packages are missing. Install them with:", *commands]))
    if jobs > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // jobs, 1)))
    with ThreadPoolExecutor(jobs) as pool:
        done = list(pool.map(lambda each: prepare_apart(each.name, folder / each.name), models))
    sys.exit(not all(done))
