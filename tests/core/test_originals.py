from dataclasses import replace

import pytest

from tacticopt import InputError
from tacticopt.model.reading import read_model
from tacticopt.store.originals import Originals


def test_the_weights_of_a_model_that_has_moved_are_known_by_the_model_beside_them(model, tmp_path):
    path = model("plain")
    originals = Originals([], [replace(read_model(path), weight_files=("data/w.bin",))])
    for folder in ("moved", "other"):
        (tmp_path / folder / "data").mkdir(parents=True)
        (tmp_path / folder / "data/w.bin").write_text("weights")
    path.rename(tmp_path / "moved/renamed.onnx")
    originals.check(tmp_path / "other/data/w.bin")
    with pytest.raises(InputError, match="or its weights"):
        originals.check(tmp_path / "moved/data/w.bin")
