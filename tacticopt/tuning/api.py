"""A search from its options, for the command and for `tacticopt.search`."""

import os
from collections.abc import Sequence

from tacticopt.accuracy.kinds import GatesOption
from tacticopt.backends.choice import CPU_NOTICE
from tacticopt.core.errors import disk_errors
from tacticopt.core.files import StrPath
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.request import DEFAULT_TOLERANCE
from tacticopt.core.text import parse_duration
from tacticopt.core.torn_imports import check_imports
from tacticopt.core.user_code import Function
from tacticopt.data.readers.registry import InputsOption
from tacticopt.data.reading import ColumnsOption, LabelsOption
from tacticopt.data.shapes.grammar import DimsOption, ShapesOption
from tacticopt.data.shapes.served import ServeOption
from tacticopt.frontends.objects import Model, model_file
from tacticopt.request.features import Assignments
from tacticopt.request.io_types import TypesOption
from tacticopt.request.keywords import checked_keywords
from tacticopt.request.resolve import NamesOption, Options
from tacticopt.request.restrictions import KnobsOption
from tacticopt.store.bundles import Bundles
from tacticopt.store.names import check_name
from tacticopt.store.store import Store
from tacticopt.tuning.budget import Budget, Limits
from tacticopt.tuning.lifecycle import Search, StoredWinner, Task
from tacticopt.workers.machines import DevicesOption, Machines, parse_devices, require_version


def search(
    model: Model,
    *,
    store: StrPath | None = None,
    backend: str = "auto",
    device: DevicesOption = 0,
    cuda: str | None = None,
    cluster: str | None = None,
    gpu_type: str | None = None,
    require_tensorrt: str | None = None,
    budget: str | float | None = None,
    trials: int | None = None,
    trial_timeout: str | float | None = None,
    shapes: ShapesOption = None,
    min_shapes: ShapesOption = None,
    opt_shapes: ShapesOption = None,
    max_shapes: ShapesOption = None,
    dims: DimsOption = (),
    serve: ServeOption = (),
    inputs: InputsOption | None = None,
    preprocess: str | Function | None = None,
    labels: LabelsOption | None = None,
    columns: ColumnsOption = (),
    trust_remote_code: bool = False,
    outputs: NamesOption = None,
    from_: NamesOption = None,
    input_types: TypesOption = (),
    output_types: TypesOption = (),
    ignore_padding: bool = False,
    precision: str | Sequence[str] | None = None,
    tolerance: str | float = DEFAULT_TOLERANCE,
    gates: GatesOption = (),
    knobs: KnobsOption = (),
    build_routes: str | Sequence[str] = (),
    max_memory: str | int | None = None,
    max_engine_size: str | int | None = None,
    tactic_sources: str | None = None,
    plugins: Sequence[StrPath] = (),
    python_plugins: str | Sequence[StrPath] = (),
    embed_plugins: bool = False,
    sparsity: bool = False,
    version_compatible: bool = False,
    exclude_lean_runtime: bool = False,
    hardware_compatibility: str | None = None,
    refit: bool = False,
    strip_weights: bool = False,
    weight_streaming: bool = False,
    weight_budget: str | int | None = None,
    input_formats: Assignments = (),
    output_formats: Assignments = (),
    layer_precisions: Assignments = (),
    dla_core: int | None = None,
    gpu_fallback: bool = False,
    preview: str | None = None,
    timing_cache: StrPath | None = None,
    cuda_graph: bool = True,
    objective: str = "median",
    name: str | None = None,
    seed: int = 0,
    force: bool = False,
    progress: Progress | None = None,
) -> StoredWinner:
    """Tune a model for this machine and store the winner, or return the stored one.

    The model is an ONNX file's path, `hf:ID`, a saved model's folder, an `onnx.ModelProto`, or a
    `torch.nn.Module` with `inputs` as its examples.

    Each argument is the `tacticopt search` option of that name and takes the same text (`dims`
    is `--dim`, `knobs` is `--set`, `from_` is `--from`, and `gates` is a repeated `--gate`, as
    other plurals are). Python values work too: seconds for durations, bytes for sizes, lists for
    `outputs` and `from_`, dicts for shapes, dims, gates, types, knobs and the weights of `serve`,
    dicts of arrays, a list of texts or any iterable of batches for `inputs`, and functions for
    `preprocess` and `gates`.

    Progress is shown in a terminal, a REPL or a notebook, and otherwise goes to the `tacticopt`
    logger. `progress=tacticopt.Progress()` sends it there always.
    """
    arguments = checked_keywords(locals())
    check_imports()
    backend, device, trials, seed = (arguments[k] for k in ("backend", "device", "trials", "seed"))
    limits = Limits(_seconds(budget), trials, _seconds(trial_timeout))
    clock = Budget(limits)
    progress = progress or Progress()
    if name is not None:
        check_name(name)
    if isinstance(plugins, str | os.PathLike):
        arguments["plugins"] = [plugins]
    machines = Machines(
        backend, parse_devices(device), cuda, cluster, (gpu_type,) if gpu_type else ()
    )
    with disk_errors():
        opened = Store(store)
        if name is not None:
            Bundles(opened).check_free(name, for_bundle=False)
        found = model_file(model, arguments, opened, progress)
        path, options = found.path, Options.from_keywords({**arguments, **found.changes})
        shared = None
        if timing_cache:
            from tacticopt.tuning.cache_file import CacheFile

            shared = CacheFile(timing_cache, progress)
        with machines.pools(progress) as pools:
            pool = machines.only(pools)
            require_version(pool.target, require_tensorrt)
            if backend == "auto" and pool.target.backend == "cpu":
                progress.notice(CPU_NOTICE)
            task = Task.of(path, options, pool, opened, progress)
            if export := found.export:
                from tacticopt.tuning.validation.export_check import check_export

                with clock.paused():
                    check_export(export, path, *task.uncut, progress)
            return Search(
                task, pool, opened, clock, progress, name, seed, force, timing_cache=shared
            ).run()


def _seconds(duration: str | float | None) -> float | None:
    return None if duration is None else parse_duration(duration)
