from contextlib import contextmanager
from datetime import date

import numpy as np
import onnx
import pytest

from tacticopt.nightly.manifest import read_manifest
from tacticopt.nightly.rebuild import Rebuild
from tacticopt.store.names import Names
from tacticopt.store.store import Store
from tacticopt.workers.machines import Machines
from tests import cases
from tests.fakes.inline import inline_pools
from tests.searching import Recorder


class Site:
    """A folder with a manifest, its models and its store."""

    def __init__(self, folder, monkeypatch, pools_of=inline_pools):
        self.pools_of = pools_of
        self.folder = folder
        self.monkeypatch = monkeypatch
        self.store = Store(folder / "store")
        self.train("a", seed=0)
        self.configure()

    def train(self, name, seed, case=cases.plain):
        onnx.save(case(np.random.default_rng(seed)), self.folder / f"{name}.onnx")

    def configure(self, *lines, top="", models=("a",), allow="true", trials="trials = 3"):
        listed = [f'[[models]]\npath = "{name}.onnx"' for name in models]
        defaults = ["[defaults]", trials, f"allow_made_up_inputs = {allow}", *lines]
        (self.folder / "tacticopt.toml").write_text("\n".join([top, *defaults, *listed]))

    def night(self, *backends, force=False, progress=None, day=1, **how):
        @contextmanager
        def pools(machines, progress):
            yield self.pools_of(backends, self.monkeypatch)

        self.monkeypatch.setattr(Machines, "pools", pools)
        manifest = read_manifest(self.folder / "tacticopt.toml", {"force": force})
        before = len(backends[0].builds)
        how |= {"clock": backends[0].now, "today": lambda: date(2026, 1, day)}
        night = Rebuild(manifest, self.store, lambda label: progress or Recorder(), **how).run()
        self.builds = backends[0].builds[before:]
        return night

    def one(self, *backends, **how):
        (result,) = self.night(*backends, **how).models
        return result

    def roll_back(self):
        return Names(self.store).roll_back("a", self.serving().record.target)

    def serving(self, name="a"):
        (entry,) = Names(self.store).entries(name)
        return entry


@pytest.fixture
def site(tmp_path, monkeypatch):
    return Site(tmp_path, monkeypatch)
