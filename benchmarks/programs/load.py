"""How long `tacticopt.load` takes beside a bare deserialize and context creation.

Usage: python -m benchmarks load NAME [--store DIR] [--repeats 5]
Every figure is from a new process, timed once its imports are done and its CUDA context is made.
"""

import argparse
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from statistics import median

from benchmarks.common.bare_tensorrt import Bare, use_first_gpu
from benchmarks.common.commands import require_gpu
from tacticopt.backends.choice import GPU_MODULES, BackendChoice
from tacticopt.backends.matching import match_machine
from tacticopt.deploy.loading import load
from tacticopt.store.lookup import find_entries
from tacticopt.store.store import Store

ONCE = f"import sys; from {__name__} import time_once; time_once(*sys.argv[1:])"
UNCACHED = "bare, without the runtime cache"


def time_once(module: str, how: str, *words: str) -> None:
    trt = import_module(module)
    import_module("tacticopt.backends.tensorrt.run.runtime")
    import_module("tacticopt.gpu.bindings_driver")
    use_first_gpu()
    started = time.perf_counter()
    if how == "load":
        engine = load(*words)
    else:
        logger = trt.Logger(trt.Logger.ERROR)
        engine = Bare(trt, logger, Path(words[0]), Path(words[1]) if words[1:] else None)
    print(time.perf_counter() - started)
    engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--store")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    require_gpu()
    store = Store(arguments.store)
    entry, runtime = match_machine(find_entries(store, arguments.name), BackendChoice("auto"))
    is_rtx = runtime.library.is_rtx
    ways = {
        "bare": ["bare", entry.engine, *([entry.cache] if is_rtx else [])],
        "load by name": ["load", arguments.name, store.root],
        "load by the model's path": ["load", entry.record.model_path, store.root],
    }
    command = [sys.executable, "-c", ONCE, GPU_MODULES[runtime.target.backend]]
    seconds: dict[str, list[float]] = {title: [] for title in ways}
    for _ in range(arguments.repeats):
        for title, words in ways.items():
            seconds[title].append(float(subprocess.check_output([*command, *map(str, words)])))
    if is_rtx:
        seconds[UNCACHED] = [float(subprocess.check_output([*command, "bare", entry.engine]))]
    print(f"{entry.record.model.file_name} on {runtime.target}")
    for title, taken in seconds.items():
        ratio = median(taken) / median(seconds["bare"])
        spread = f"{1000 * min(taken):.0f} to {1000 * max(taken):.0f}"
        print(f"{title:32} {1000 * median(taken):6.0f} ms ({spread}): {ratio:.2f}x bare")
