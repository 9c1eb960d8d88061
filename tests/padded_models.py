"""Small models of sequences, some of which padding leaves alone and some of which it does not."""

import numpy as np
import onnx

_HEADER = '<ir_version: 8, opset_import: ["": 17]>'
_TEXT = "int64[batch, sequence] ids, int64[batch, sequence] mask"
_FRAMES = "float[batch, sequence, 16] x"
_POOLED = "float[batch, 16] y"
_EMBEDDED = "x = Gather(table, ids)"
_KEPT = "shown = Cast<to=1>(mask)\n kept = Unsqueeze(shown, two)"
_MASKED_MEAN = """weighted = Mul(x, kept)
    total = ReduceSum<keepdims=0>(weighted, one)
    count = ReduceSum<keepdims=0>(kept, one)
    y = Div(total, count)"""
_ATTENTION = """keys = Transpose<perm=[0,2,1]>(x)
    scores = MatMul(x, keys)
    bias = Unsqueeze(penalty, one)
    biased = Add(scores, bias)
    weights = Softmax(biased)
    y = MatMul(weights, x)"""
_PENALTY = "shown = Cast<to=1>(mask)\n hidden = Sub(unit, shown)\n penalty = Mul(hidden, %s)"
_STEP = """present = Concat<axis=1>(past, x)
    keys = Transpose<perm=[0,2,1]>(present)
    scores = MatMul(x, keys)
    shown = Cast<to=9>(mask)
    spread = Unsqueeze(shown, one)
    biased = Where(spread, scores, lowest)
    weights = Softmax(biased)
    y = MatMul(weights, present)"""
_DECODER = "float[batch, 1, 16] x, float[batch, past, 16] past, int64[batch, %s] mask"
_DECODED = "float[batch, 1, 16] y, float[batch, ?, 16] present"
_TOKENS = "float[batch, sequence, 16] y"

# The inputs, the outputs and the nodes.
MODELS = {
    "masked_mean": (_TEXT, _POOLED, f"{_EMBEDDED}\n {_KEPT}\n {_MASKED_MEAN}"),
    "self_attention": (_TEXT, _TOKENS, f"{_EMBEDDED}\n {_PENALTY % 'lowest'}\n {_ATTENTION}"),
    "soft_mask": (_TEXT, _TOKENS, f"{_EMBEDDED}\n {_PENALTY % 'mild'}\n {_ATTENTION}"),
    "additive_mask": (
        f"{_FRAMES}, float[batch, sequence] mask",
        _TOKENS,
        f"penalty = Identity(mask)\n {_ATTENTION}",
    ),
    "inverted_mask": (
        f"{_FRAMES}, bool[batch, sequence] ignored",
        _POOLED,
        f"mask = Not(ignored)\n {_KEPT}\n {_MASKED_MEAN}",
    ),
    "pad_token": (
        "int64[batch, sequence] ids",
        _POOLED,
        f"{_EMBEDDED}\n pads = Equal(ids, one)\n mask = Not(pads)\n {_KEPT}\n {_MASKED_MEAN}",
    ),
    "mean": (_FRAMES, _POOLED, "y = ReduceMean<axes=[1], keepdims=0>(x)"),
    "maximum": (_FRAMES, _POOLED, "y = ReduceMax<axes=[1], keepdims=0>(x)"),
    "maximum_of_tokens": (
        "int64[batch, sequence] ids",
        _POOLED,
        f"{_EMBEDDED}\n y = ReduceMax<axes=[1], keepdims=0>(x)",
    ),
    "maximum_under_a_mask": (
        _TEXT,
        _POOLED,
        f"{_EMBEDDED}\n {_KEPT}\n z = Mul(x, kept)\n y = ReduceMax<axes=[1], keepdims=0>(z)",
    ),
    "last_token": (_FRAMES, _POOLED, "y = Gather<axis=1>(x, last)"),
    "both_ends": (
        _FRAMES,
        _POOLED,
        "a = Gather<axis=1>(x, last)\n b = Gather<axis=1>(x, first)\n y = Add(a, b)",
    ),
    "centred_rows": (_FRAMES, _TOKENS, "centre = ReduceMean<axes=[0]>(x)\n y = Sub(x, centre)"),
    "flattened": (_FRAMES, "float[?, 16] y", "y = Flatten<axis=2>(x)"),
    "scaled_when_long": (
        _FRAMES,
        _TOKENS,
        """size = Shape<start=1, end=2>(x)
        is_long = Greater(size, long)
        factor = Where(is_long, mild, unit)
        y = Mul(x, factor)""",
    ),
    "least_number": (
        "int64[batch, sequence] ids",
        "int64[batch] y",
        "y = ReduceMin<axes=[1], keepdims=0>(ids)",
    ),
    "largest_number": (
        "int64[batch, sequence] ids",
        "int64[batch] y",
        "y = ReduceMax<axes=[1], keepdims=0>(ids)",
    ),
    "other_positions_when_long": (
        _FRAMES,
        _TOKENS,
        """size = Shape<start=1, end=2>(x)
        is_long = Greater(size, middle)
        rate = Where(is_long, mild, unit)
        count = Squeeze(size)
        back = Neg(count)
        steps = Range(first, back, last)
        positions = Cast<to=1>(steps)
        angles = Mul(positions, rate)
        turns = Cos(angles)
        column = Unsqueeze(turns, one)
        y = Mul(x, column)""",
    ),
    "last_token_by_all_masks": (
        _TEXT,
        _POOLED,
        f"""{_EMBEDDED}
        ends = Gather<axis=1>(mask, last)
        least = ReduceMin<keepdims=0>(ends)
        is_left_padded = Cast<to=9>(least)
        lengths = ReduceSum(mask, one)
        places = Sub(lengths, one)
        counted = GatherND<batch_dims=1>(x, places)
        final = Gather<axis=1>(x, last)
        y = Where(is_left_padded, final, counted)""",
    ),
    "label_of_a_mean": (
        _FRAMES,
        "bool[batch, 16] y",
        "mean = ReduceMean<axes=[1], keepdims=0>(x)\n y = Greater(mean, lowest)",
    ),
    "label_of_a_masked_mean": (
        _TEXT,
        "bool[batch, 16] y",
        f"{_EMBEDDED}\n {_KEPT}\n {_MASKED_MEAN.replace('y =', 'z =')}\n y = Greater(z, lowest)",
    ),
    "labels_of_centred_tokens": (
        _FRAMES,
        "bool[batch, sequence, 16] y",
        "mean = ReduceMean<axes=[1]>(x)\n z = Sub(x, mean)\n y = Greater(z, lowest)",
    ),
    "floor_under_the_peak": (
        _FRAMES,
        _TOKENS,
        "z = Tanh(x)\n peak = ReduceMax(z)\n floor = Add(peak, mild)\n y = Max(z, floor)",
    ),
    "chosen_token": (
        f"{_FRAMES}, int64[batch, 1] place",
        _POOLED,
        "y = GatherND<batch_dims=1>(x, place)",
    ),
    "windowed_attention": (
        _TEXT,
        _TOKENS,
        f"""{_EMBEDDED}
        size = Shape<start=1, end=2>(ids)
        count = Squeeze(size)
        back = Neg(count)
        steps = Range(first, back, last)
        column = Unsqueeze(steps, one)
        apart = Sub(column, steps)
        distance = Abs(apart)
        is_near = Less(distance, middle)
        shown = Cast<to=9>(mask)
        spread = Unsqueeze(shown, one)
        is_seen = And(spread, is_near)
        keys = Transpose<perm=[0,2,1]>(x)
        scores = MatMul(x, keys)
        biased = Where(is_seen, scores, lowest)
        weights = Softmax(biased)
        y = MatMul(weights, x)""",
    ),
    "pairs": (
        _FRAMES,
        "float[batch, sequence, sequence] y",
        "keys = Transpose<perm=[0,2,1]>(x)\n y = MatMul(x, keys)",
    ),
    "decoder": (_DECODER % "LONGER", _DECODED, _STEP),
    "decoder_with_two_names": (_DECODER % "total", _DECODED, _STEP),
}


def write(name, folder):
    inputs, outputs, nodes = MODELS[name]
    model = onnx.parser.parse_model(f"{_HEADER} graph ({inputs}) => ({outputs}) {{ {nodes} }}")
    table = np.random.default_rng(0).normal(0, 0.5, (50, 16)).astype("f")
    table[0] = 0
    constants = {
        "table": table,
        "one": [1],
        "two": [2],
        "long": [38],
        "middle": [20],
        "last": -1,
        "first": 0,
    }
    constants |= {"unit": np.float32(1), "lowest": np.float32(-1e4), "mild": np.float32(-6)}
    used = {name for node in model.graph.node for name in node.input}
    for constant in sorted(used & constants.keys()):
        values = np.asarray(constants[constant])
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, constant))
    for dim in (dim for each in model.graph.input for dim in each.type.tensor_type.shape.dim):
        if dim.dim_param == "LONGER":
            dim.dim_param = "past + 1"
    onnx.save(model, path := folder / f"{name}.onnx")
    return path


def dims_of(name, shortest=1, rows=4):
    if not name.startswith("decoder"):
        return [f"batch=1:{rows}:8", f"sequence={shortest}:24:40"]
    return ["batch=1:4:8", "past=1:15:39", *["total=2:16:40"] * name.endswith("names")]


def call(name, batch, length, seed=0):
    """Rows of several lengths. A decoder's are padded in front, as its users do."""
    rng = np.random.default_rng([seed, batch, length])
    mask = np.arange(length) < np.r_[length, rng.integers(1, length + 1, batch - 1)][:, None]
    x = rng.normal(0, 0.5, (batch, length, 16)).astype("f")
    if name.startswith("decoder"):
        whole = np.c_[mask[:, ::-1], np.ones(batch)].astype("i8")
        return {"x": x[:, :1] + 1, "past": x, "mask": whole}
    ids = np.where(mask, rng.integers(2, 50, mask.shape), int(name == "pad_token"))
    given = {"ids": ids, "x": x, "ignored": ~mask, "mask": mask.astype("i8")}
    given["place"] = np.full((batch, 1), -seed)
    if name == "additive_mask":
        given["mask"] = np.where(mask, 0, -1e4).astype("f")
    return {key: array for key, array in given.items() if f"] {key}" in MODELS[name][0]}
