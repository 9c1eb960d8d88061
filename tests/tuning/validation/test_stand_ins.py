"""A search with real inputs leaves what an export needs to do without them."""

from contextlib import closing

import numpy as np

from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.matching import stored_plan
from tacticopt.export.sharing import Sharing
from tacticopt.store.archive import import_archive, write_archive
from tacticopt.store.entry import STAND_IN_FILES, Entry
from tacticopt.store.store import Store
from tests.networks import save, tokens, two_branches


def test_an_8_bit_entry_is_shared_with_no_gpu_and_no_model(search, layered, tmp_path):
    path, backend, real = save(two_branches(), tmp_path), layered(), tokens(32)
    options = {"inputs": {"x": real}, "precision": "fp16,int8", "tolerance": 0.02}
    result = search(backend, trials=4, path=path, **options)
    assert result.settings["precision"] == "int8+fp16"
    path.unlink()

    sharing = Sharing(BackendChoice("auto"), None, tmp_path, print)
    write_archive([Entry.read(result.entry)], {}, tmp_path / "a.zip", sharing.contents)
    assert real[-1, 0].tobytes() not in (tmp_path / "a.zip").read_bytes()
    (imported,) = import_archive(tmp_path / "a.zip", Store(tmp_path / "serving"))
    entry = Entry.read(imported.entry)
    with closing(backend.runtime().open(stored_plan(entry.folder, entry.record))) as session:
        for inputs, expected in zip(*entry.checked_sets(), strict=True):
            assert expected["y"].any()
            np.testing.assert_array_equal(session.run(inputs)["y"], expected["y"])


def test_made_up_inputs_need_no_stand_ins(search, noisy):
    assert not set(STAND_IN_FILES) & set(search(noisy(), trials=1).record.files)
