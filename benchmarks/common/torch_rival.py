"""A zoo model under `torch.compile`, as a lane of a race: FP16, frozen, and in a CUDA graph."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config
from torch._inductor.compile_fx import compile_fx

from benchmarks.common.racing import device_turn
from benchmarks.zoo import MODELS
from benchmarks.zoo.model import WEIGHTS, parse_shapes
from tacticopt.accuracy.gate import Gate
from tacticopt.backends.choice import BackendChoice
from tacticopt.core.records.request import DEFAULT_TOLERANCE
from tacticopt.store.entry import Entry

_WARM_UPS = 3
_DEVICE = "cuda"


class TorchRival:
    """Takes and returns the same FP32 tensors as the engines, so both pay for the same casts."""

    def __init__(self, folder: Path, backend: str) -> None:
        """Compiles out of turn. The first calls time kernels, so they have the GPU alone."""
        started = time.perf_counter()
        self._is_trained = (folder / WEIGHTS).exists()
        module = MODELS[folder.name].torch_module(folder).half().to(_DEVICE)
        self._inputs = {name: each.to(_DEVICE) for name, each in _example(folder).items()}
        device_id, turn, turns = BackendChoice(backend).runtime().device_id, ExitStack(), []

        def forward(*tensors: torch.Tensor) -> list[torch.Tensor]:
            halves = (each.half() if each.is_floating_point() else each for each in tensors)
            return [output.float().contiguous() for output in module(*halves)]

        def inductor(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable:
            turn.close()
            compiled = compile_fx(graph, inputs)
            turn.enter_context(device_turn(device_id))
            turns.append(time.perf_counter())
            return compiled

        _load_libraries()
        torch._inductor.config.freezing = True
        torch.backends.cudnn.benchmark = True
        self._compiled = torch.compile(forward, dynamic=False, backend=inductor)
        with turn:
            for _ in range(_WARM_UPS):
                self._run()
            # A capture may collect garbage, which takes long among the compiler's objects.
            gc.freeze()
            with self.loaded() as timer:
                timer(1)
        ended = time.perf_counter()
        print(
            f"torch.compile: {len(turns)} graphs in {ended - started:.0f} s, "
            f"the last {ended - turns[-1]:.1f} s of them with the GPU's lock"
        )

    def take_inputs(self, entry: Entry) -> str:
        """Race on the entry's first inputs. Returns the accuracy on them."""
        (inputs, *_), (reference, *_) = entry.checked_sets()
        for name, tensor in self._inputs.items():
            tensor.copy_(torch.tensor(inputs[name]))
        if not self._is_trained:
            return "random weights, so not judged"
        outputs = dict(zip(reference, (each.cpu().numpy() for each in self._run()), strict=True))
        gate = Gate(entry.record.model.outputs, entry.record.gates, DEFAULT_TOLERANCE)
        return str(gate.judge([reference], [outputs]))

    @contextmanager
    def loaded(self) -> Iterator[Callable[[int], list[float]]]:
        """A new capture, timed launch by launch with CUDA events, as the engines are."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._run()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def launch() -> float:
            start.record(stream)
            graph.replay()
            end.record(stream)
            end.synchronize()
            return start.elapsed_time(end)

        stream = torch.cuda.current_stream()
        yield lambda launches: [launch() for _ in range(launches)]

    @torch.no_grad()
    def _run(self) -> list[torch.Tensor]:
        return self._compiled(*self._inputs.values())


def _example(folder: Path) -> dict[str, torch.Tensor]:
    shapes = parse_shapes(MODELS[folder.name].shapes)
    if not (file := folder / "inputs/0.npz").exists():
        # Pictures, which only the search preprocesses.
        return {name: torch.randn(shape) for name, shape in shapes.items()}
    with np.load(file) as arrays:
        return {name: torch.from_numpy(arrays[name]) for name in shapes}


def _load_libraries() -> None:
    """cuDNN and cuBLAS take seconds to load, which need not be spent with the lock."""
    ones = torch.ones(8, 8, 8, 8, dtype=torch.half, device=_DEVICE)
    torch.nn.functional.linear(torch.conv2d(ones, ones).flatten(1), ones[0, 0], ones[0, 0, 0])
