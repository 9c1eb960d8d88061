"""Small transformers of texts, with positions, masks and pooling as exporters spell them."""

import numpy as np
import onnx
import onnxruntime

ROWS, TOKENS, WIDTH, HEADS = 6, 24, 32, 2
DIMS = ["batch=1:4:8", "sequence=2:16:40"]

_SIZES = """length = Shape<start=1, end=2>(ids)
    count = Squeeze(length)
    steps = Range(first, count, second)
    rows = Shape<end=1>(ids)"""
POSITIONS = {
    "absolute": "where = Gather(positions, steps)\n x0 = Add(words, where)",
    # As RoBERTa counts them.
    "counted": """seen = Cast<to=7>(shown)
        counts = CumSum(seen, second)
        where = Gather(positions, counts)
        x0 = Add(words, where)""",
}
_DISTANCES = """queries = Unsqueeze(steps, one)
    apart = Sub(queries, steps)
    distances = Abs(apart)
    biases = Gather(by_distance, distances)
    bias = Transpose<perm=[2,0,1]>(biases)
    ahead = Less(apart, first)"""
_KEYS = "keys = Unsqueeze(shown, middle)\n hidden = Not(keys)"
_PENALTY = "penalty = Where(keys, zero, lowest)"
# From a layer's `scores` to its `masked`.
MASKS = {
    "added": "masked# = Add(scores#, penalty)",
    "filled": "masked# = Where(hidden, infinite, scores#)",
    "kept": "masked# = Where(keys, scores#, lowest)",
    "biased": "biased# = Add(scores#, bias)\n masked# = Add(biased#, penalty)",
    "causal": "either# = Or(hidden, ahead)\n masked# = Where(either#, lowest, scores#)",
    "clamped": "sum# = Add(scores#, penalty)\n masked# = Max(sum#, lowest)",
    "soft": "soft# = Where(keys, zero, mild)\n masked# = Add(scores#, soft#)",
    "none": "masked# = Identity(scores#)",
}
_HEADS = """%(name)s0# = MatMul(x#, %(name)s)
    %(name)s1# = Reshape(%(name)s0#, by_head)
    %(name)s2# = Transpose<perm=[%(order)s]>(%(name)s1#)"""
_ORDERS = {"query": "0,2,1,3", "key": "0,2,3,1", "value": "0,2,1,3"}
_LAYER = """%s
    scores# = MatMul(query2#, key2#)
    %s
    %s
    context# = MatMul(weights#, value2#)
    joined# = Transpose<perm=[0,2,1,3]>(context#)
    flat# = Reshape(joined#, by_token)
    mixed# = MatMul(flat#, out)
    added# = Add(mixed#, x#)
    NEXT = LayerNormalization(added#, gains)"""
_SOFTMAX = "weights# = Softmax(masked#)"
# As torch.nn.MultiheadAttention has it, with the heads among the rows.
_MERGED = """merged_shape# = Concat<axis=0>(any, length, length)
    merged# = Reshape(masked#, merged_shape#)
    soft_merged# = Softmax(merged#)
    whole_shape# = Shape(scores#)
    weights# = Reshape(soft_merged#, whole_shape#)"""
_SPREAD = "spread = Unsqueeze(shown, two)\n factor = Cast<to=1>(spread)"
_POOLED, _EACH = f"float[batch, {WIDTH}] y", f"float[batch, sequence, {WIDTH}] y"
POOLINGS = {
    "first": (_POOLED, "y = Gather<axis=1>(x2, first)"),
    "mean": (
        _POOLED,
        f"""{_SPREAD}
        weighted = Mul(x2, factor)
        total = ReduceSum<keepdims=0>(weighted, one)
        number = ReduceSum<keepdims=0>(factor, one)
        some = Max(number, tiny)
        y = Div(total, some)""",
    ),
    "maximum": (
        _POOLED,
        f"{_SPREAD}\n z = Where(spread, x2, mild)\n y = ReduceMax<axes=[1], keepdims=0>(z)",
    ),
    "zeroed": (_EACH, f"{_SPREAD}\n y = Mul(x2, factor)"),
    "tokens": (_EACH, "y = Identity(x2)"),
    "tags": ("int64[batch, sequence] y", "y = ArgMax<axis=2, keepdims=0>(x2)"),
    "unmasked_mean": (_POOLED, "y = ReduceMean<axes=[1], keepdims=0>(x2)"),
    "last": (_POOLED, "y = Gather<axis=1>(x2, last)"),
    "chosen": (_POOLED, "y = GatherND<batch_dims=1>(x2, place)"),
    # False on nearly every text, whatever its padding holds.
    "rare_label": (
        f"bool[batch, {WIDTH}] y",
        "z = ReduceMean<axes=[1], keepdims=0>(x2)\n y = Less(z, mild)",
    ),
    "decoded": (
        f"float[batch, target, {WIDTH}] y",
        """z = Gather<axis=1>(x2, first)
        memory = Unsqueeze(z, one)
        answers = Gather(table, targets)
        y = Add(memory, answers)""",
    ),
}
_POOLING_INPUTS = {"chosen": ", int64[batch, 1] place", "decoded": ", int64[batch, target] targets"}
# The inputs besides the tokens, and how they make `shown`.
GIVEN = {
    "mask": (", int64[batch, sequence] mask", "shown = Cast<to=9>(mask)"),
    "padding": (", bool[batch, sequence] padding", "shown = Not(padding)"),
    "token": ("", "pads = Equal(ids, second)\n shown = Not(pads)"),
}


def write(
    folder,
    mask="added",
    pooling="first",
    positions="absolute",
    given="mask",
    merges_heads=False,
    is_fixed=False,
    seed=0,
):
    heads = "\n".join(_HEADS % {"name": name, "order": order} for name, order in _ORDERS.items())
    layer = _LAYER % (heads, MASKS[mask], _MERGED if merges_heads else _SOFTMAX)
    layers = (layer.replace("#", str(n)).replace("NEXT", f"x{n + 1}") for n in range(2))
    outputs, head = POOLINGS[pooling]
    inputs = "int64[batch, sequence] ids" + GIVEN[given][0]
    inputs += _POOLING_INPUTS.get(pooling, "")
    start = [_SIZES, GIVEN[given][1], "words = Gather(table, ids)", POSITIONS[positions]]
    nodes = "\n".join([*start, _DISTANCES, _KEYS, _PENALTY, *layers, head])
    text = f'<ir_version: 8, opset_import: ["": 17]> graph ({inputs}) => ({outputs}) {{ {nodes} }}'
    lead = [ROWS, TOKENS] if is_fixed else [0, 0]
    if is_fixed:
        text = text.replace("batch,", f"{ROWS},").replace(" sequence", f" {TOKENS}")
    model, random = onnx.parser.parse_model(text), np.random.default_rng(seed)
    shapes = {"table": (50, WIDTH), "positions": (48, WIDTH), "by_distance": (48, HEADS)}
    constants = {name: random.normal(size=shape) for name, shape in shapes.items()}
    constants |= {name: random.normal(0, 0.1, (WIDTH, WIDTH)) for name in (*_ORDERS, "out")}
    constants |= {"gains": np.ones(WIDTH), "zero": 0.0, "lowest": -1e4, "infinite": -np.inf}
    constants |= {"mild": -4.0, "tiny": 1e-9, "first": 0, "second": 1, "last": -1, "any": [-1]}
    constants |= {"one": [1], "two": [2], "middle": [1, 2]}
    constants |= {"by_head": [*lead, HEADS, WIDTH // HEADS], "by_token": [*lead, WIDTH]}
    for name, values in constants.items():
        array = np.asarray(values)
        array = array.astype("f") if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    names = [value.name for value in model.graph.input]
    # Without the nodes that this variant does not need.
    needed = onnx.utils.Extractor(model).extract_model(names, ["y"])
    onnx.save(needed, path := folder / "encoder.onnx")
    return path


def call(rows=ROWS, tokens=TOKENS, seed=0, given="mask", is_odd=False):
    """Texts that fill about a third. An odd call has rows that are not tokens and then padding."""
    random = np.random.default_rng([seed, rows, tokens])
    shown = np.arange(tokens) < random.integers(1, 2 + tokens * 3 // 5, (rows, 1))
    if is_odd:
        shown[0], shown[-1], shown[rows // 2, :1] = shown[0, ::-1], False, False
    ids = random.integers(2, 50, shown.shape)
    if given == "token":
        return {"ids": np.where(shown, ids, 1)}
    return {"ids": ids} | ({"mask": shown.astype("i8")} if given == "mask" else {"padding": ~shown})


def answer(path, inputs):
    return onnxruntime.InferenceSession(str(path)).run(None, inputs)[0]
