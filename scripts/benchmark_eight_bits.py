"""What INT8 costs a trained classifier on real pictures, on the GPU.

Usage: python scripts/benchmark_eight_bits.py FOLDER [--tactic-sources LIST]
FOLDER has `resnet18-trained` and `pictures` from export_models.py.
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from tacticopt.accuracy.gate import Gate
from tacticopt.backends.choice import BackendChoice, choose_backend
from tacticopt.backends.protocol import Plan
from tacticopt.core.recipe import Recipe
from tacticopt.core.source import Source
from tacticopt.data.split import calibration_sets
from tacticopt.model.reading import read_model
from tacticopt.quantization.calibration import calibrate
from tacticopt.reference.outputs import compute_reference
from tacticopt.tuning.request import Options, resolve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tactic-sources")
    arguments = parser.parse_args()
    path = arguments.folder / "resnet18-trained.onnx"
    choice = BackendChoice(choose_backend("auto"))
    builder, model = choice.builder(runtime := choice.runtime()), read_model(path)
    pictures, sources = arguments.folder / "pictures.npy", arguments.tactic_sources
    resolved = resolve(Options(inputs=pictures, tactic_sources=sources), model, builder)
    sets = [batch.inputs for batch in resolved.dataset]
    split = resolved.dataset.split().without_holding_out()
    held_out = [sets[index] for index in split.selection]
    reference = compute_reference(path, held_out, made_up=False)
    calibration = calibrate(path, list(calibration_sets(sets, split.calibration)))
    head = tuple(site.node for site in calibration.sites if site.kind == "product")
    with tempfile.TemporaryDirectory() as name:
        scratch, settings = Path(name), {"precision": "int8+fp16"}
        ranges = calibration.write(scratch / "calibration.json")
        source = Source(path, model, resolved.request, (), scratch, ranges)
        builder.build(source, settings, scratch, recipe=Recipe(unquantized=head))
        plan = Plan(scratch / runtime.engine_file, None, settings, model.outputs)
        with closing(runtime.open(plan)) as session:
            outputs = [session.run(arrays) for arrays in held_out]
    expected, found = (np.vstack([each["logits"] for each in s]) for s in (reference, outputs))
    print(f"{runtime.target}, INT8 but for {', '.join(head)}, on {len(found)} held-out pictures")
    for kind in ("l2", "cosine", "topk"):
        print(f"  {Gate(model.outputs, {'logits': kind}, 0.01).judge(reference, outputs)}")
    first = expected.argmax(axis=1, keepdims=True)
    for count in (1, 5):
        kept = (np.argsort(-found, axis=1)[:, :count] == first).sum()
        print(f"  FP32's first class is among INT8's first {count} for {kept} pictures")


if __name__ == "__main__":
    main()
