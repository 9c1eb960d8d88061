"""Models that plain FP16 spoils on ordinary inputs, each in many spellings, with such an input.

In each, the layer that is named `layer` has no part in the trouble.
"""

from typing import NamedTuple

import numpy as np
import onnx.parser
from onnx import numpy_helper

from tacticopt.model.graph import all_nodes

RANDOM = np.random.default_rng(0)
FRAME, BINS, BANDS, WIDTH = 1024, 32, 8, 2560


def normal(*shape, scale=1.0):
    return RANDOM.normal(0, scale, shape).astype("f")


TIMES = np.arange(4 * FRAME)
NOTE = (0.9 * np.sin(2 * np.pi * 9 * TIMES / FRAME) + normal(1, TIMES.size, scale=0.01)).astype("f")
WHISPER = normal(1, TIMES.size, scale=3e-6)
BASIS = np.exp(2j * np.pi * np.outer(np.arange(FRAME), np.arange(BINS)) / FRAME)
MEL = np.repeat(np.eye(BANDS), BINS // BANDS, axis=0) * 0.8
PEAKS = normal(1, 8, 9600, scale=0.05)
PEAKS[0, range(8), range(2381, 9600, 1002)] = 1
STRIPES = normal(1, 2, 2, WIDTH)
COLUMNS = np.arange(2000, 2512, 16) + 0.3
PLACES = np.stack([COLUMNS, np.zeros(32)], -1)[None, None]
HALF = np.array([WIDTH - 1, 1]) / 2

CONSTANTS = {"zero": 0.0, "one": 1.0, "two": 2.0, "third": 1 / 3, "minus_half": -0.5, "ten": 10.0}
CONSTANTS |= {"floor": 1e-4, "epsilon": 1e-12, "pcm": 32768.0, "columns": 120.0, "apart": 7680.0}
CONSTANTS |= {
    "first": [0],
    "second": [1],
    "third_axis": [2],
    "last": [-1],
    "four": [4],
    "eight": [8],
}
CONSTANTS |= {"i0": 0, "i1": 1, "i2": 2, "i120": 120, "frame": FRAME, "bins": [BINS], "yes": True}
CONSTANTS |= {
    "frames": [1, 4, FRAME],
    "pairs": [1, 4, 2, BINS],
    "flat": [1, -1],
    "matrix": [1, 2, 3],
}
CONSTANTS |= {"points": [1, 1, 32, 2], "grid_size": [1, 2, 2, 16], "rows": [1, 8, 1]}
CONSTANTS |= {
    "real": BASIS.real,
    "imaginary": BASIS.imag,
    "both": np.c_[BASIS.real, BASIS.imag],
    "kernels": np.c_[BASIS.real, BASIS.imag].T[:, None],
    "mel": MEL,
    "mel_first": MEL.T,
    "mel_kernels": MEL.T[..., None],
    "learned_mel": MEL - 1e-9,
    "exponents": np.linspace(0.2, 0.4, BANDS),
    "w": normal(8, 8, scale=0.4),
    "eye": np.eye(8),
    "ids": np.arange(9600.0) * 3 + 10001,
    "turn": [[0.0, 1.0], [1.0, 0.0]],
    "mixer": normal(2, 2, 1, 1),
    "to_flow": normal(2, 2, 2, 80, scale=0.02),
    "to_matrix": normal(4 * WIDTH, 6, scale=1e-6),
    "identity": [0.2001, 0, 0.7003, 0, 1, 0],
    "homogeneous": np.c_[np.linspace(-1, 1, 32), -np.ones(32), np.ones(32)],
    "pixels": PLACES,
    "places": PLACES / HALF - 1,
    "half": HALF,
    "boxes": np.c_[COLUMNS, np.zeros(32), COLUMNS + 1, np.ones(32)],
    "as_boxes": [32, 2],
    "pictures": [0] * 32,
    "along": COLUMNS,
    "centres": np.arange(9600) + 0.5,
    "ones": np.ones(4),
    "zeros": np.zeros(4),
    "one_and_eight": [1, 8],
    "spread": normal(1, 8),
    "places_first": (PLACES / HALF - 1).transpose(0, 3, 1, 2),
    "shrink": np.diag([0.9, 1])[..., None, None],
}


class Fragile(NamedTuple):
    signature: str
    body: str
    inputs: dict
    opset: int = 17

    def model(self):
        proto = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : {self.opset}]>
            main {self.signature} {{ {self.body.replace(";", " ")} }}""")
        nodes = list(all_nodes(proto.graph))
        for name in sorted({name for node in nodes for name in node.input} & set(CONSTANTS)):
            array = np.asarray(CONSTANTS[name])
            array = array.astype("f") if array.dtype.kind == "f" else array
            proto.graph.initializer.append(numpy_helper.from_array(array, name))
        for node in nodes:
            node.name = node.output[0]
        return proto


def front_end(body, x=NOTE, given="float[1,4096]"):
    """`body` makes `features`, with a row for each frame."""
    signature = f"({given} x) => (float[1,4,8] layer)"
    return Fragile(signature, f"{body}; layer = MatMul(features, w)", {"x": x})


FRAMED = "f = Reshape(x, frames);"
PARTS = "a = MatMul(f, real); b = MatMul(f, imaginary);"
SQUARED = "aa = Mul(a, a); bb = Mul(b, b); p = Add(aa, bb);"
POWER = f"{FRAMED} {PARTS} {SQUARED}"
PAIRED = f"{FRAMED} z = MatMul(f, both); c = Reshape(z, pairs);"
LOGARITHM = "k = Max(m, floor); features = Log(k)"
LOG_MEL = f"m = MatMul(p, mel); {LOGARITHM}"
TURN = "Transpose<perm=[0,2,1]>"
POWERS = {
    "products": front_end(POWER + LOG_MEL),
    "convolutions": front_end(
        f"""u = Unsqueeze(x, second); z = Conv<strides=[1024]>(u, kernels); q = Pow(z, two);
        aa, bb = Split<axis=1>(q); p = Sum(aa, bb); n = Conv(p, mel_kernels); m = {TURN}(n);
        k = Clip(m, floor); features = Log(k)"""
    ),
    "STFT": front_end(
        f"""u = Unsqueeze(x, last); z = STFT(u, frame, , frame);
        c = Slice(z, first, bins, third_axis); a = Gather<axis=3>(c, i0); b = Gather<axis=3>(c, i1);
        a2 = Gather<axis=3>(c, i0); b2 = Gather<axis=3>(c, i1);
        aa = Mul(a, a2); bb = Mul(b, b2); p = Add(aa, bb); {LOG_MEL}"""
    ),
    "sum of squares": front_end(
        f"{PAIRED} p = ReduceSumSquare<axes=[2], keepdims=0>(c); {LOG_MEL}"
    ),
    "norm": front_end(
        f"{PAIRED} r = ReduceL2<axes=[2], keepdims=0>(c); p = Pow(r, two); {LOG_MEL}"
    ),
    "Einsum": front_end(
        f"""{PAIRED} p = Einsum<equation="btcf,btcf->btf">(c, c);
        m = Einsum<equation="btf,fm->btm">(p, mel); {LOGARITHM}"""
    ),
    "magnitude": front_end(f"{POWER} r = Sqrt(p); m = MatMul(r, mel); {LOGARITHM}"),
    "filters first": front_end(
        f"{POWER} t = {TURN}(p); n = MatMul(mel_first, t); m = {TURN}(n); {LOGARITHM}"
    ),
    "learned filters": front_end(f"{POWER} n = MatMul(p, learned_mel); m = Relu(n); {LOGARITHM}"),
    "Softplus": front_end(f"{POWER} n = MatMul(p, mel); m = Softplus(n); {LOGARITHM}"),
    "batch normalization": front_end(
        f"{POWER} n = MatMul(p, mel); m = BatchNormalization(n, ones, zeros, zeros, ones);"
        + LOGARITHM
    ),
    "log1p": front_end(f"{POWER} m = MatMul(p, mel); k = Add(m, one); features = Log(k)"),
    "decibels below the peak": front_end(
        f"""{POWER} m = MatMul(p, mel); top = ReduceMax(m); k = Div(m, top); l = Log(k);
        features = Mul(l, ten)"""
    ),
    "cube root": front_end(f"{POWER} m = MatMul(p, mel); features = Pow(m, third)"),
    "learned roots": front_end(f"{POWER} m = MatMul(p, mel); features = Pow(m, exponents)"),
    "quiet": front_end(
        f"{POWER} m = MatMul(p, mel); k = Add(m, epsilon); features = Log(k)", WHISPER
    ),
    "scaled to 16 bits": front_end(
        f"s = Mul(x, pcm); f = Reshape(s, frames); {PARTS} {SQUARED} {LOG_MEL}"
    ),
    "16-bit samples": front_end(
        f"s = Cast<to=1>(x); f = Reshape(s, frames); {PARTS} {SQUARED} {LOG_MEL}",
        (NOTE * 30000).astype("i"),
        "int32[1,4096]",
    ),
    "given spectrum": front_end(
        f"m = MatMul(x, mel); {LOGARITHM}", np.exp(normal(1, 4, BINS, scale=7)), "float[1,4,32]"
    ),
    "across a branch": front_end(
        f"""{POWER} m = If(yes) <
            then_branch = t () => (float[1,4,8] o) {{ o = MatMul(p, mel) }},
            else_branch = e () => (float[1,4,8] q) {{ q = MatMul(p, learned_mel) }}>;
        {LOGARITHM}"""
    ),
    "summed in a loop": front_end(
        f"""{POWER} n = MatMul(p, mel); m = Loop(i2, yes, n) <
            body = l (int64 i, bool go, float[1,4,8] so_far) => (bool on, float[1,4,8] more) {{
                on = Identity(go); more = Add(so_far, so_far) }}>;
        {LOGARITHM}"""
    ),
}


def decoder(body, given="", **inputs):
    """`body` makes `y` of the maps in `layer`, whose peaks are `score` at `index`."""
    peaks = """top, index = TopK(layer, second); place = Cast<to=1>(index);
        score = ReduceMax<axes=[2]>(layer)"""
    signature = f"(float[1,8,9600] x{given}) => (float[?,?,?] y)"
    return Fragile(signature, f"layer = MatMul(eye, x); {peaks}; {body}", {"x": PEAKS, **inputs})


ROW = "ratio = Div(place, columns); row = Floor(ratio); start = Mul(row, columns);"
COLUMN = f"{ROW} column = Sub(place, start);"
JOIN = "Concat<axis=2>"
IDS = np.arange(50001, 50017, 2).reshape(1, 8, 1)
INDICES = {
    "rows and columns": decoder(f"{COLUMN} y = {JOIN}(column, row, score)"),
    "class ids": decoder(
        f"best = ArgMax<axis=2>(layer); label = Cast<to=1>(best); y = {JOIN}(score, label)"
    ),
    "remainder": decoder(
        f"r = Mod<fmod=1>(place, columns); d = Sub(place, r); y = {JOIN}(score, d, place)"
    ),
    "offset by a layer": decoder(f"a = Add(place, score); b = Sub(a, score); y = {JOIN}(b, score)"),
    "rows picked afterwards": decoder(
        f"a = {JOIN}(place, score); b = {TURN}(a); y = Gather<axis=1>(b, first)"
    ),
    "cast back": decoder(
        f"""a = Add(place, one); b = Cast<to=7>(a); c = Mod(b, i120); d = Cast<to=1>(c);
        y = {JOIN}(d, score)"""
    ),
    "for a layer": decoder(f"{COLUMN} a = Div(column, columns); b = MatMul(w, a); y = Mul(b, ten)"),
    "kept above a score": decoder(
        "good = Greater(score, third); keep = Cast<to=1>(good); y = Mul(place, keep)"
    ),
    "apart by class": decoder("a = Mul(place, apart); b = Add(a, score); y = Div(b, apart)"),
    "turned points": decoder(f"a = {JOIN}(place, place); b = MatMul(a, turn); y = Add(b, one)"),
    "table of ids": decoder(f"label = Gather(ids, index); y = {JOIN}(label, score)"),
    "weighted by a sharp Softmax": decoder(
        f"""a = Mul(layer, columns); p = Softmax(a); b = Mul(p, ids); c = ReduceSum(b, last);
        y = {JOIN}(c, score)"""
    ),
    "integer input": decoder(f"a = Cast<to=1>(n); y = {JOIN}(a, score)", ", int64[1,8,1] n", n=IDS),
    "float ids handed on": decoder(
        f"a = Reshape(n, rows); y = {JOIN}(a, score)", ", float[1,8,1] n", n=IDS.astype("f")
    ),
    "float ids counted on": decoder(
        f"a = Add(n, two); y = {JOIN}(a, score)", ", float[1,8,1] n", n=IDS.astype("f")
    ),
    "float ids beside features": decoder(
        f"a, b = Split<axis=2>(n, one_and_eight); c = MatMul(b, w); y = {JOIN}(a, c)",
        ", float[1,8,9] n",
        n=np.concatenate([IDS, normal(1, 8, 8)], 2).astype("f"),
    ),
    "an id of two bytes": decoder(
        f"a = Cast<to=1>(n); b = Mul(a, columns); c = Add(b, a); y = {JOIN}(c, score)",
        ", uint8[1,8,1] n",
        n=IDS.astype("B"),
    ),
    "centres of pixels": decoder(f"a = Gather(centres, index); y = {JOIN}(a, score)"),
    "float ids looked up": decoder(
        """a = Reshape(n, rows); b = Cast<to=7>(a); c = Mod(b, i120); d = Cast<to=1>(c);
        y = Add(d, score)""",
        ", float[1,8,1] n",
        n=IDS.astype("f"),
    ),
    "time between stamps": decoder(
        f"""a = Cast<to=1>(n); b = {TURN}(a); d = Sub(a, b); e = MatMul(d, w); y = Mul(e, third)""",
        ", int64[1,8,1] n",
        n=IDS,
    ),
    "range": decoder(
        f"""s = Shape(x); n = Gather(s, i2); end = Cast<to=1>(n); all = Range(zero, end, one);
        a = Gather(all, index); y = {JOIN}(a, score)"""
    ),
    "counted mask": decoder(
        f"""good = Less(layer, third); keep = Cast<to=1>(good); count = CumSum(keep, i2);
        a = GatherElements<axis=2>(count, index); y = {JOIN}(a, score)"""
    ),
    "in a branch": decoder(
        f"""a = If(yes) <
            then_branch = t () => (float[1,8,1] column) {{ {COLUMN} }},
            else_branch = e () => (float[1,8,1] o) {{ o = Add(place, one) }}>;
        y = {JOIN}(a, score)"""
    ),
}


def sampler(body, given="", opset=17, **inputs):
    """`body` makes `sampled` of `x`. It may read `flow`, a shift in pixels for 32 points."""
    flow = "c = Conv<strides=[1,80]>(x, to_flow); flow = Transpose<perm=[0,2,3,1]>(c);"
    body = f"{flow * ('flow' in body)} {body}; layer = Conv(sampled, mixer)"
    signature = f"(float[1,2,2,2560] x{given}) => (float[?,?,?,?] layer)"
    return Fragile(signature, body, {"x": STRIPES, **inputs}, opset)


SAMPLE = 'sampled = GridSample<align_corners=1, padding_mode="border">(x, grid)'
NORMALIZED = f"a = Div(moved, half); grid = Sub(a, one); {SAMPLE}"
MATRIX = "v = Reshape(x, flat); g = Gemm(v, to_matrix, identity); theta = Reshape(g, matrix);"
GIVEN = ", float[1,1,32,2] at"
BY_HAND = """left = Floor(u); share = Sub(u, left); right = Add(left, one);
    i = Cast<to=7>(left); j = Cast<to=7>(right); a = Gather<axis=3>(x, i); b = Gather<axis=3>(x, j);
    d = Sub(b, a); e = Mul(d, share); sampled = Add(a, e)"""
GRIDS = {
    "shifted": sampler(f"a = Div(flow, half); grid = Add(a, places); {SAMPLE}"),
    "smoothed": sampler(
        f"""a = Div(flow, half); b = Add(a, places);
        grid = AveragePool<kernel_shape=[3,1]>(b); {SAMPLE}"""
    ),
    "turned by a convolution": sampler(
        f"""a = Div(flow, half); t = Transpose<perm=[0,3,1,2]>(a); b = Add(t, places_first);
        d = Conv(b, shrink); grid = Transpose<perm=[0,2,3,1]>(d); {SAMPLE}"""
    ),
    "in pixels": sampler(f"moved = Add(flow, pixels); {NORMALIZED}"),
    "clipped": sampler(f"m = Add(flow, pixels); moved = Clip(m, zero, apart); {NORMALIZED}"),
    "given": sampler(f"moved = Reshape(at, points); {NORMALIZED}", GIVEN, at=PLACES.astype("f")),
    "affine": sampler(f"{MATRIX} grid = AffineGrid(theta, grid_size); {SAMPLE}", opset=20),
    "affine, decomposed": sampler(
        f"""{MATRIX} t = {TURN}(theta); a = MatMul(homogeneous, t); grid = Reshape(a, points);
        {SAMPLE}"""
    ),
    "boxes": sampler(
        """a = Reshape(flow, as_boxes); b = Concat<axis=1>(a, a); rois = Add(b, boxes);
        sampled = RoiAlign<sampling_ratio=1>(x, rois, pictures)"""
    ),
    "by hand": sampler(
        f"f = Reshape(flow, last); h = Slice(f, first, bins); u = Add(h, along); {BY_HAND}"
    ),
    "by hand, at given places": sampler(BY_HAND, ", float[32] u", u=COLUMNS.astype("f")),
    "refined in a loop": sampler(
        f"""start = Add(flow, pixels); moved = Loop(i2, yes, start) <
            body = l (int64 i, bool go, float[1,1,32,2] now) => (bool on, float[1,1,32,2] next) {{
                on = Identity(go); next = Add(now, flow) }}>;
        {NORMALIZED}"""
    ),
}
