from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tacticopt.backends.cpu.builder import CpuBuilder
from tacticopt.core.records.progress import Progress
from tacticopt.cuts.resolving import resolve_cut
from tacticopt.request.resolve import Options
from tacticopt.store.store import Store


@pytest.fixture
def saved(tmp_path):
    def save(case, *arguments, seed=0, **options):
        model = case(np.random.default_rng(seed), *arguments)
        onnx.save(model, path := tmp_path / "model.onnx", **options)
        return path

    return save


@pytest.fixture
def cut(tmp_path, reference_in_process):
    """Resolves a search's options for a part, and builds nothing."""

    def resolve(path, **keywords):
        options, store = Options.from_keywords(keywords), Store(tmp_path / "engines")
        part = resolve_cut(path, options, CpuBuilder(1), store, Progress())
        return SimpleNamespace(**part._asdict(), request=part.resolved.request)

    return resolve
