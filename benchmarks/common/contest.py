"""One model of the zoo: its search, with torch.compile beside it, and then the closing race.

`zoo` runs this as a process for each model, with a `Contest` as JSON for its argument. The search
is a command of its own, so the race has a process that has opened no engine.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from subprocess import CalledProcessError
from typing import TYPE_CHECKING

from benchmarks.common.racing import race, search
from benchmarks.common.results import TORCH, WINNER, Result
from benchmarks.zoo import MODELS
from tacticopt.backends.choice import choose_backend
from tacticopt.core.records.knobs import PRECISION
from tacticopt.core.records.record import EXPERT
from tacticopt.core.serial import from_json
from tacticopt.store.entry import RECORD_FILE, Entry

if TYPE_CHECKING:
    from benchmarks.common.torch_rival import TorchRival

# Waits for the GPU count too. The fewest loads that give an interval run in any case.
RACE_S = 40


@dataclass(frozen=True)
class Contest:
    # The model's folder, which has its name, and the folder for its result.
    folder: Path
    results: Path
    store: Path
    backend: str
    search_options: tuple[str, ...]
    expert_builds: int
    with_torch: bool
    with_entropy: bool

    def run(self) -> None:
        with ThreadPoolExecutor(1) as beside:
            searching = beside.submit(self._search)
            rival, note = self._compile()
            entry, result = searching.result()
        others = {}
        if rival:
            others[TORCH], note = rival.loaded, rival.take_inputs(entry)
        with tempfile.TemporaryDirectory() as scratch:
            if self.with_entropy:
                from benchmarks.common.entropy_rival import ENTROPY, entropy_rival

                others[ENTROPY] = entropy_rival(entry, self.folder / "inputs", Path(scratch))
            latencies, ratios = race(entry, self.expert_builds, others, RACE_S)
        result = replace(result, latencies_ms=latencies, ratios=ratios, torch_note=note)
        replace(result, is_raced=True).write(self.results)

    def _search(self) -> tuple[Entry, Result]:
        """Its result is written at once, and stands if the race never ends."""
        model, started = MODELS[self.folder.name], time.perf_counter()
        options = ["--shapes", model.shapes, "--inputs", self.folder / "inputs", *model.options]
        options += ["--backend", self.backend, *self.search_options]
        entry, _ = search(model.name, self.folder / "model.onnx", self.store, options)
        record, outcome = entry.record, entry.record.outcome
        baselines, expert = outcome.baselines, outcome.baselines.get(EXPERT)
        latencies = {name: each.latency_ms for name, each in baselines.items()}
        result = Result(
            model.name,
            model.group,
            target=str(record.target),
            latencies_ms={WINNER: outcome.latency_ms, **latencies},
            ratios={name: each.speedup for name, each in baselines.items()},
            is_expert_accurate=any(
                each.is_accurate for each in record.trials if expert and each.number == expert.trial
            ),
            accuracy=str(record.task or record.accuracy),
            builds_until_winner=sum(each.number <= outcome.trial for each in record.trials),
            builds=len(record.trials),
            precision=str(outcome.settings.get(PRECISION, "fp32")),
            recipe=tuple(record.winner.recipe.in_short()),
            cause=record.cause or "",
            search_s=time.perf_counter() - started,
            forms_s=record.effort.forms_s,
        )
        result.write(self.results)
        shutil.copyfile(entry.folder / RECORD_FILE, self.results / RECORD_FILE)
        return entry, result

    def _compile(self) -> tuple["TorchRival | None", str]:
        if not (self.with_torch and MODELS[self.folder.name].torch_module and find_spec("torch")):
            return None, ""
        try:
            from benchmarks.common.torch_rival import TorchRival

            return TorchRival(self.folder, choose_backend(self.backend)), ""
        except Exception as error:  # PyTorch's errors share no base class.
            traceback.print_exc()
            return None, f"failed: {error}"


def _end_with_the_zoo() -> None:
    """Standard input closes when the zoo ends. The search is in this process's group."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_zoo, daemon=True).start()
    try:
        from_json(Contest, json.loads(sys.argv[1])).run()
    except CalledProcessError as error:
        # The search has said why.
        sys.exit(error.returncode)
