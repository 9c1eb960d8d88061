"""Reading ahead into pinned memory, with no GPU under the session."""

from contextlib import closing

import numpy as np

from tacticopt.core.arrays import saved_sets
from tacticopt.core.arrays.saved_sets import SavedSets, ScaledPixels, save_sets
from tacticopt.workers import feeding
from tests import cases
from tests.fakes.driver import HostStream


def test_each_set_is_uploaded_from_where_it_was_read(runtime, built, tmp_path, monkeypatch):
    monkeypatch.setattr(saved_sets, "_BLOCK_BYTES", 200)
    monkeypatch.setattr(feeding, "_SMALLEST_BYTES", 0)
    _, plan = built(cases.open_batch.__name__, ["batch=1:4:64"])
    pixels = np.random.default_rng(0).integers(0, 256, (64, 16), np.uint8)
    scaling = np.array([[0.01], [-1]], "f")
    given = [ScaledPixels(pixels[size : 2 * size], scaling) for size in range(1, 21)]
    floats = [each.pixels * np.float32(0.01) - 1 for each in given]
    save_sets(tmp_path / "in.npz", ({"x": (given, floats)[n % 2][n]} for n in range(20)))
    sets, sources, upload = SavedSets(tmp_path / "in.npz"), [], HostStream.upload
    session = runtime.open(plan)
    with closing(feeding.Feeder(session, plan, sets[:8])) as feeder:
        wanted = [session.run({"x": x}) for x in floats]
        monkeypatch.setattr(
            HostStream, "upload", lambda s, a, h: sources.append(h) or upload(s, a, h)
        )
        found = [*feeder.outputs(3), *feeder.outputs(None)]
        feeder.begin(sets[8:])
        found += feeder.outputs(None)
        assert len({source.ctypes.data for source in sources[-24:]}) == 6
        sources.clear()
    np.testing.assert_equal(found, wanted)
