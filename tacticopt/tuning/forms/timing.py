"""Building cut-outs in each of their forms on the search's workers, and timing them."""

import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tacticopt.backends.protocol import EngineFiles
from tacticopt.core.errors import BackendError
from tacticopt.core.memory import full_gpu_cure
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import PRECISION, Settings
from tacticopt.core.records.recipe import Recipe
from tacticopt.core.records.request import Features, InputType, Request
from tacticopt.model.reading import read_model
from tacticopt.rewrites.cutouts import LAYER, Cutout
from tacticopt.store.form_timings import FormTimes
from tacticopt.tuning.candidates import CandidateFiles
from tacticopt.workers.executors import ExecutorLostError
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import AlikeJob, CutoutJob
from tacticopt.workers.jobs import Jobs
from tacticopt.workers.processes import WorkerTimeoutError

_AS_WRITTEN = ""


def kernel_request(request: Request) -> Request:
    """What of a request decides which kernels a cut-out gets."""
    given = request.features
    features = Features(given.sparsity, hardware_compatibility=given.hardware_compatibility)
    return Request(tactic_sources=request.tactic_sources, features=features)


def saved_cutout(cutout: Cutout, folder: Path, request: Request, settings: Settings) -> BuildInput:
    """In FP16 its inputs and outputs are FP16 too, as they are inside the whole engine."""
    folder.mkdir()
    cutout.save(path := folder / "cutout.onnx")
    model, request = read_model(path), kernel_request(request)
    if settings[PRECISION] == "fp16":
        inputs, outputs = (
            [spec.name for spec in specs if spec.dtype == "float32"]
            for specs in (model.inputs, model.outputs)
        )
        request = replace(
            request,
            input_types=dict.fromkeys(inputs, InputType("float16")),
            output_types=dict.fromkeys(outputs, "float16"),
        )
    return BuildInput(path, model, request, (), folder)


@dataclass
class _Engines:
    """Of one cut-out."""

    source: BuildInput
    by_form: dict[str, EngineFiles] = field(default_factory=dict)
    # A hang or a full GPU says nothing about the layer, and so must not be remembered.
    had_bad_luck: bool = False


@dataclass(frozen=True)
class CutoutTimer:
    workers: WorkerGroup
    candidates: CandidateFiles
    settings: Settings
    # How many workers may build at once.
    seats: int
    timeout_s: float

    def time(self, cutouts: Mapping[str, Cutout]) -> Iterator[tuple[str, FormTimes]]:
        """Nothing is timed before every build has ended."""
        request = self.workers.source.request
        folder = tempfile.TemporaryDirectory(dir=self.workers.source.scratch)
        with folder as scratch, self.workers.all_devices():
            built = {
                key: _Engines(saved_cutout(cutout, Path(scratch, key), request, self.settings))
                for key, cutout in cutouts.items()
            }
            self._build((engines, _AS_WRITTEN) for engines in built.values())
            usable = [key for key, engines in built.items() if engines.by_form]
            self._build((built[key], form) for key in usable for form in cutouts[key].forms)
            for key, engines in built.items():
                job = AlikeJob(engines.by_form, engines.source.interface.inputs)
                if not engines.had_bad_luck:
                    with suppress(BackendError):
                        times = self.workers.call(Jobs.time_cutout, job, self.timeout_s)
                        yield key, FormTimes(str(cutouts[key]), times.pop(_AS_WRITTEN, None), times)

    def _build(self, wanted: Iterable[tuple[_Engines, str]]) -> None:
        running: deque[Callable[[], None]] = deque()
        for number, (engines, form) in enumerate(wanted):
            if len(running) == self.seats:
                running.popleft()()
            running.append(self._start(engines, form, number % self.seats))
        for finish in running:
            finish()

    def _start(self, engines: _Engines, form: str, seat: int) -> Callable[[], None]:
        source, first = engines.source, engines.by_form.get(_AS_WRITTEN)
        folder = Path(tempfile.mkdtemp(dir=source.scratch))
        plan = self.candidates.plan(folder, self.settings, source)
        recipe = Recipe(forms={LAYER: form} if form else {})
        job = CutoutJob(source, recipe, plan, first.cache if first else None)
        wait = self.workers.worker(seat).submit(Jobs.build_cutout, job)

        def finish() -> None:
            try:
                wait(time.monotonic() + self.timeout_s)
                engines.by_form[form] = plan
            except (WorkerTimeoutError, ExecutorLostError):
                engines.had_bad_luck = True
            except BackendError as error:
                engines.had_bad_luck |= bool(full_gpu_cure(error.cause))

        return finish
