"""Which dimensions the reference lets a search pad."""

import numpy as np
import onnxruntime
import pytest

from tacticopt.backends.cpu.builder import CpuBuilder
from tacticopt.core.arrays.padding import cropped, padded
from tacticopt.core.records.buckets import Buckets
from tacticopt.data.synthetic import make_inputs
from tacticopt.model.telltales import Telltales, picking_inputs
from tacticopt.tuning.validation.host_checks import BatchProbe
from tacticopt.tuning.validation.padding_proof import PaddingProbe
from tests import padded_models
from tests.backends.sources import source_of

BOTH = {"batch": "end", "sequence": "end"}
ROWS = {"batch": "end"}


def proof_of(name, folder, shortest=1, is_given=True, rows=4):
    path = padded_models.write(name, folder)
    source = source_of(path, CpuBuilder(1), folder, padded_models.dims_of(name, shortest, rows))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    (exposed := folder / "exposed").mkdir()
    session = onnxruntime.InferenceSession(str(Telltales(path).exposed(exposed)), options)
    names = [output.name for output in session.get_outputs()]

    def run(asked):
        try:
            return [dict(zip(names, session.run(names, each), strict=True)) for each in asked]
        except Exception:
            return None

    model, request = source.model, source.request
    given = [padded_models.call(name, rows, 24 - 9 * name.startswith("decoder"))]
    examples = given if is_given else make_inputs(model.inputs, request.shapes)
    dimensions = BatchProbe(model, request, run, False).dimensions(examples, run(examples))
    picking = picking_inputs(path, model)
    proof = PaddingProbe(model, request, run, False, dimensions, examples, picking).proof()
    largest = {name: each.max for name, each in request.shapes.items()}
    return proof, Buckets(proof.paddings, proof.fills, largest), run


@pytest.mark.parametrize("is_given", [True, False], ids=["given", "made up"])
@pytest.mark.parametrize(
    ("name", "sides"),
    [
        ("masked_mean", BOTH),
        ("self_attention", BOTH),
        ("additive_mask", BOTH),
        ("inverted_mask", BOTH),
        ("pad_token", BOTH),
        ("pairs", BOTH),
        ("soft_mask", ROWS),
        ("mean", ROWS),
        ("maximum", ROWS),
        ("maximum_of_tokens", ROWS),
        ("maximum_under_a_mask", ROWS),
        ("both_ends", ROWS),
        ("scaled_when_long", ROWS),
        ("other_positions_when_long", ROWS),
        ("least_number", ROWS),
        ("largest_number", ROWS),
        ("label_of_a_masked_mean", BOTH),
        ("label_of_a_mean", ROWS),
        ("labels_of_centred_tokens", ROWS),
        ("chosen_token", ROWS),
        ("windowed_attention", ROWS),
        ("floor_under_the_peak", {}),
        ("last_token_by_all_masks", ROWS),
        ("centred_rows", {"sequence": "end"}),
        ("flattened", {}),
        ("last_token", {"batch": "end", "sequence": "front"}),
        ("decoder", {"batch": "end", "past": "front"}),
        ("decoder_with_two_names", {"batch": "end", "past": "front"}),
    ],
)
def test_only_harmless_padding_is_used(name, sides, is_given, tmp_path):
    proof, buckets, run = proof_of(name, tmp_path, is_given=is_given)
    assert {p.name: "front" if p.is_in_front else "end" for p in proof.paddings} == sides
    assert len(proof.unpadded) == 2 - len(sides)
    for batch, length in ((1, 1), (3, 17), (8, 39)):
        inputs = padded_models.call(name, batch, length, seed=1)
        placement = buckets.place({name: array.shape for name, array in inputs.items()})
        expected, whole = run([inputs, padded(inputs, placement, buckets.fills)])
        found = cropped(whole, placement)
        for output in found.keys() & {"y", "present"}:
            np.testing.assert_allclose(found[output], expected[output], atol=1e-5, strict=True)


def test_rows_whose_masks_meet_are_padded_with_a_mask_that_keeps_their_answers(tmp_path):
    _, buckets, run = proof_of("last_token_by_all_masks", tmp_path)
    inputs = padded_models.call("last_token_by_all_masks", 3, 17)
    inputs["mask"] = inputs["mask"][:, ::-1].copy()
    placement = buckets.place({name: array.shape for name, array in inputs.items()})
    alone, kept, zeroed = run(
        [inputs, *(padded(inputs, placement, f) for f in (buckets.fills, {}))]
    )
    np.testing.assert_array_equal(kept["y"][:3], alone["y"])
    assert not np.allclose(zeroed["y"][:3], alone["y"])


def test_rows_that_are_merged_with_positions_show_at_an_optimum_of_one_row(tmp_path):
    proof, _, _ = proof_of("flattened", tmp_path, rows=1)
    assert not proof.paddings


@pytest.mark.parametrize("name", ["maximum", "maximum_of_tokens", "maximum_under_a_mask"])
def test_a_maximum_is_found_where_no_call_is_short_enough_to_show_it(name, tmp_path):
    proof, _, _ = proof_of(name, tmp_path, shortest=24)
    assert proof.unpadded == {"sequence": "padding it changes 'y'"}
