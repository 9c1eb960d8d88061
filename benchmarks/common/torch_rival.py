"""A zoo model under `torch.compile`, as a lane of a race: FP16, frozen, and in a CUDA graph.

Run as a program, it compiles one model, which fills Inductor's cache for the race.
Usage: python -m benchmarks.common.torch_rival FOLDER NAME
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config

from benchmarks.zoo import MODELS
from benchmarks.zoo.model import parse_shapes

_WARM_UPS = 3


class TorchRival:
    """Takes and returns the same FP32 tensors as the engines, so both pay for the same casts."""

    def __init__(self, folder: Path, name: str, inputs: Mapping[str, np.ndarray]) -> None:
        module = MODELS[name].torch_module(folder / name).half().cuda()

        def forward(*tensors: torch.Tensor) -> list[torch.Tensor]:
            halves = (each.half() if each.is_floating_point() else each for each in tensors)
            return [output.float().contiguous() for output in module(*halves)]

        torch.compiler.reset()
        torch._inductor.config.freezing = True
        torch.backends.cudnn.benchmark = True
        self._compiled = torch.compile(forward, dynamic=False)
        names = parse_shapes(MODELS[name].shapes)
        self._inputs = [torch.from_numpy(inputs[each]).cuda() for each in names]
        for _ in range(_WARM_UPS):
            self.outputs = [output.cpu().numpy() for output in self._run()]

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
        return self._compiled(*self._inputs)


if __name__ == "__main__":
    zoo, model = Path(sys.argv[1]), sys.argv[2]
    TorchRival(zoo, model, np.load(zoo / model / "inputs/0.npz"))
