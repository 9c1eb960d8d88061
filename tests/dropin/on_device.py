"""The stand-in for TensorRT and CUDA, whose device memory is that of the host's tensors."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.run.runtime import TensorRTRuntime
from tacticopt.core.records.build_input import BuildInput
from tacticopt.deploy import libraries
from tacticopt.deploy.engine import Engine
from tacticopt.store.entry import Entry
from tests.fakes.driver import HostDriver
from tests.fakes.tensorrt import StandIn


@contextmanager
def on_device(module, rtx, tmp_path, monkeypatch):
    """The module's engines take the path of device arrays. Yields their driver."""
    monkeypatch.setattr(libraries._Torch, "is_on_device", lambda *_: True)
    monkeypatch.setattr(libraries._Torch, "current_stream", lambda *_: 0)
    driver = HostDriver()
    runtime = TensorRTRuntime(Library("tensorrt-rtx", StandIn(rtx.trt, driver)), driver)
    settings = {"precision": "tf32", "cuda_graph": True, "specialization": "lazy"}
    with ExitStack() as engines:
        for runner in module.forward.runners:
            record = runner.engine.record
            (folder := tmp_path / runner.part.key).mkdir()
            source = BuildInput(Path(record.model_path), record.model, record.request, (), folder)
            prepare_and_build(TensorRTBuilder(runtime.library, driver), source, settings, folder)
            files = EngineFiles(folder / "model.engine", None, settings, record.interface.outputs)
            session = runtime.open(replace(files, buckets=record.outcome.buckets))
            engine = engines.enter_context(Engine(Entry(folder, record), session))
            runner.engine = lambda given, own=engine: own(
                {name: torch.from_numpy(array) for name, array in given.items()}
            )
        yield driver
