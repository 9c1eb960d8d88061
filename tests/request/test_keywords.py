import pytest

import tacticopt
from tacticopt.core.records.options import OPTIONS

_VALUED = [each.keyword for each in OPTIONS if each.kind != "switch"]


@pytest.mark.parametrize("keyword", [*_VALUED, "name", "store"])
def test_a_value_of_no_usable_type_is_an_input_error(model, tmp_path, keyword):
    options = {"store": tmp_path / "store", "backend": "cpu", "trials": 1, keyword: object()}
    with pytest.raises(tacticopt.InputError):
        tacticopt.search(model("open_batch"), **options)


@pytest.mark.parametrize(
    "wrong", [{"shapes": (2, 8)}, {"precision": 16}, {"dims": 3}, {"trials": "many"}], ids=str
)
def test_the_error_names_the_keyword(model, tmp_path, wrong):
    with pytest.raises(tacticopt.InputError, match=f"`{next(iter(wrong))}` cannot be"):
        tacticopt.search(model("open_batch"), store=tmp_path, backend="cpu", **wrong)


def test_whole_numbers_may_be_text_and_none_is_the_default(model, tmp_path):
    options = {"trials": "1", "seed": "7", "device": None, "objective": None, "dims": None}
    record = tacticopt.search(model("open_batch"), store=tmp_path, backend="cpu", **options).record
    assert (len(record.trials), record.effort.seed, record.request.objective) == (1, 7, "median")
