"""Time each form on a layer of the kind that it is made for, in FP16, as a search times a cut-out.

The weights are random. A time includes a small convolution before the layer and a pool after it.
"""

import argparse
import math
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import onnx

from benchmarks.common.racing import device_turn
from tacticopt.backends.choice import BackendChoice, choose_backend
from tacticopt.backends.protocol import EngineFiles
from tacticopt.core.errors import BackendError
from tacticopt.core.records.knobs import CUDA_GRAPH, PRECISION
from tacticopt.core.records.recipe import Recipe
from tacticopt.core.records.request import Request
from tacticopt.request.resolve import parse_tactic_sources
from tacticopt.rewrites.cutouts import LAYER, Cutout
from tacticopt.rewrites.forms.applying import forms_of, timed_graph
from tacticopt.tuning.forms.timing import saved_cutout
from tacticopt.workers import cutouts
from tacticopt.workers.job_specs import CutoutJob

_AS_WRITTEN = "as written"
_SETTINGS = {PRECISION: "fp16", CUDA_GRAPH: True}
_PADDED = "pads=[1,1,1,1]"

# The shapes of inputs and weights, and the nodes in ONNX's text format. `layer` has the forms.
LAYERS = {
    "grouped": ("x 16,256,28,28; w 256,8,3,3", f"layer = Conv<group=32, {_PADDED}>(x, w)"),
    "depthwise": ("x 16,192,28,28; w 192,1,7,7", "layer = Conv<group=192, pads=[3,3,3,3]>(x, w)"),
    "long": ("x 2,768,499; w 768,48,128", "layer = Conv<group=16, pads=[64,64]>(x, w)"),
    "transposed": (
        "x 1,128,3200; w 128,64,16",
        "layer = ConvTranspose<strides=[8], pads=[4,4]>(x, w)",
    ),
    "upsampling": (
        "x 4,64,128,128; w 32,64,3,3",
        f"""s = Constant<value=float[4] {{1,1,2,2}}>()
        large = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , s)
        layer = Conv<{_PADDED}>(large, w)""",
    ),
    "branches": (
        "x 16,96,28,28; w 96,96,3,3; w1 96,96,1,1",
        f"""layer = Conv<{_PADDED}>(x, w)
        narrow = Conv(x, w1)
        both = Add(layer, narrow)
        y = Add(both, x)""",
    ),
    "unaligned": ("x 4,60,64,64; w 60,60,3,3", f"layer = Conv<{_PADDED}>(x, w)"),
    "one-output": ("x 2,64,240,320; w 1,64,3,3", f"layer = Conv<{_PADDED}>(x, w)"),
    "long-sum": ("x 1,2048,17,17; w 256,2048,3,3", f"layer = Conv<{_PADDED}>(x, w)"),
    "video-stem": (
        "x 4,3,16,112,112; w 64,3,3,7,7",
        "layer = Conv<strides=[1,2,2], pads=[1,3,3,1,3,3]>(x, w)",
    ),
    "video": ("x 4,256,4,14,14; w 256,256,3,3,3", "layer = Conv<pads=[1,1,1,1,1,1]>(x, w)"),
    "temporal": ("x 2,192,8,56,56; w 192,192,3,1,1", "layer = Conv<pads=[1,0,0,1,0,0]>(x, w)"),
    "excitation": (
        "x 16,1152,1,1; w 48,1152,1,1; w1 1152,48,1,1",
        "layer = Conv(x, w)\n few = Relu(layer)\n many = Conv(few, w1)\n y = Sigmoid(many)",
    ),
    "mean": ("x 2,72,65,65", "layer = GlobalAveragePool(x)"),
    "instance-norm": (
        "x 2,1,160000; w 512,1,10; w1 512; w2 512",
        "frames = Conv<strides=[5]>(x, w)\n layer = InstanceNormalization(frames, w1, w2)",
    ),
    "lstm": (
        "x 32,128,192; w 2,192,192; w1 2,192,48",
        'layer = LSTM<hidden_size=48, direction="bidirectional">(x, w, w1)',
    ),
    "small-heads": (
        "x 64,8,256,8; k 64,8,8,256; v 64,8,256,8",
        "scores = MatMul(x, k)\n layer = Softmax<axis=-1>(scores)\n y = MatMul(layer, v)",
    ),
}


def cutout_of(name: str, folder: Path) -> Cutout:
    tensors, nodes = LAYERS[name]
    inputs = ", ".join("float[{1}] {0}".format(*each.split()) for each in tensors.split(";"))
    header = '<ir_version: 8, opset_import: ["": 17]>'
    model = onnx.parser.parse_model(f"{header} graph ({inputs}) => () {{ {nodes} }}")
    graph, random = model.graph, np.random.default_rng(0)
    for node in graph.node:
        node.name = node.output[0]
    graph.output.add(name=graph.node[-1].name)
    for weight in [each for each in graph.input if each.name.startswith("w")]:
        shape = [dim.dim_value for dim in weight.type.tensor_type.shape.dim]
        values = random.standard_normal(shape, "f") / math.sqrt(math.prod(shape[1:]))
        graph.initializer.append(onnx.numpy_helper.from_array(values, weight.name))
        graph.input.remove(weight)
    onnx.save(onnx.shape_inference.infer_shapes(model), path := folder / "layer.onnx")
    shaped = timed_graph(path, {})
    layer, ends = shaped.node(LAYER), (*shaped.inputs, *shaped.outputs)
    # Three channels or fewer mark a model's own input or output, which is no map. Nor are tokens.
    maps = () if layer.op_type in ("LSTM", "Softmax") else [v for v in ends if v.shape[1] > 3]
    computed = tuple(node for node in shaped if node.op_type != "Constant")
    return Cutout(layer, tuple(forms_of(layer)), computed, maps)


def time_forms(name: str, choice: BackendChoice, request: Request, folder: Path) -> str:
    runtime, cutout = choice.runtime(), cutout_of(name, folder)
    builder, source = (
        choice.builder(runtime),
        saved_cutout(cutout, folder / "0", request, _SETTINGS),
    )
    sessions, cache = {}, None
    with ExitStack() as loaded:
        for form in (_AS_WRITTEN, *cutout.forms):
            own = Path(tempfile.mkdtemp(dir=folder))
            files = own / runtime.engine_file, own / runtime.cache_file
            plan = EngineFiles(*files, _SETTINGS, source.interface.outputs)
            recipe = Recipe(forms={LAYER: form} if cache else {})
            try:
                cutouts.build(builder, runtime, CutoutJob(source, recipe, plan, cache))
            except BackendError as error:
                if not cache:
                    return f"cannot be built: {error.cause}"
                continue
            sessions[form] = loaded.enter_context(closing(runtime.open(plan)))
            cache = cache or plan.cache
        with device_turn(runtime.device_id):
            times = cutouts.time_alike(sessions, cutouts.noise_for(source.interface.inputs))
    return ", ".join(
        f"{form} {1e3 * times[form]:.1f} µs" if form in times else f"{form} failed"
        for form in (_AS_WRITTEN, *cutout.forms)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", metavar="LAYER", nargs="*", help=", ".join(LAYERS))
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--tactic-sources", default="")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(LAYERS):
        parser.error(f"There is no layer {min(unknown)!r}. Give some of: {', '.join(LAYERS)}.")
    if (backend := choose_backend(arguments.backend)) == "cpu":
        parser.error("Forms are for TensorRT, so this needs a GPU.")
    choice = BackendChoice(backend)
    request = Request(tactic_sources=parse_tactic_sources(arguments.tactic_sources))
    print(choice.runtime().target)
    for name in arguments.names or LAYERS:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {time_forms(name, choice, request, Path(folder))}")
