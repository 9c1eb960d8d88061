"""How tacticopt copes with size: a large model, a long graph, a dataset, a full store. Needs Linux.

Usage: python -m benchmarks sizes PART [--folder DIR]
  weights  peak memory of each process in a search and an FP16 conversion of a 2.5 GB model
  rtx      that of an FP16 build of it by TensorRT-RTX, which needs no GPU, beside a bare one
  rewrites bytes written by three graph rewrites of a model with 1 GiB of weights
  nodes    time and memory of reading, converting and searching 2,000 and 20,000 nodes
  pictures time and memory of a search on 5,000 pictures, and on 50,000
  store    `list` and `load` among 1,000 entries
  prompt   `--help`, and how soon a search ends after Ctrl-C or SIGTERM
Options that it does not know go to `tacticopt search`.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from benchmarks.common.commands import TACTICOPT, watched
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.request import Request
from tacticopt.rewrites.applying import applied_rewrites, describe_model
from tacticopt.rewrites.pipeline import rewritten_graph
from tacticopt.store.entry import Key
from tacticopt.store.names import Names
from tacticopt.store.store import Store

READ = "from tacticopt.rewrites.applying import describe_model as step; arguments = [model]"
CONVERT = (
    "from tacticopt.rewrites.precision.convert import convert_model as step; "
    "arguments = [model, model.with_name('half.onnx'), 'fp16']"
)
BUILD = """
from tacticopt.backends.preparation import prepare_and_build as step
from tacticopt.core.records.build_input import BuildInput
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.library import import_library
from tacticopt.core.records.request import Request
from tacticopt.model.reading import read_model
builder = TensorRTBuilder(import_library("tensorrt-rtx", "tensorrt_rtx"), None)
source = BuildInput(model, read_model(model), Request(), (), model.parent)
arguments = [builder, source, {"precision": "fp16"}, model.parent]
"""
BARE_BUILD = """
import tensorrt_rtx as trt
def step():
    builder = trt.Builder(logger := trt.Logger())
    parser = trt.OnnxParser(network := builder.create_network(), logger)
    assert parser.parse_from_file(str(model))
    assert builder.build_serialized_network(network, builder.create_builder_config())
arguments = []
"""
LOAD = "import sys, tacticopt; tacticopt.load(*sys.argv[1:])"
_BATCH, _SIDE, _CLASSES = 32, 224, 1000


def write_chain(path: Path, layers: int, width: int, table_rows: int = 0) -> int:
    """MatMul and Tanh, again and again, with external weights. Returns their size."""
    random, nodes, weights, last = np.random.default_rng(0), [], [], "x"
    shapes = [(table_rows, width)] * bool(table_rows) + [(width, width)] * layers
    with path.with_suffix(".data").open("wb") as file:
        for number, shape in enumerate(shapes):
            tensor = TensorProto(name=f"w{number}", data_type=TensorProto.FLOAT, dims=shape)
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": Path(file.name).name, "offset": file.tell()}
            for key, value in {**place, "length": 4 * shape[0] * shape[1]}.items():
                tensor.external_data.add(key=key, value=str(value))
            weights.append(tensor)
            if table_rows and not number:
                nodes.append(helper.make_node("Gather", ["w0", "x"], [last := "rows"]))
                random.standard_normal(shape, np.float32).tofile(file)
                continue
            # Near the identity, so that a long chain stays accurate.
            noise = random.standard_normal(shape, np.float32) * np.float32(0.1 / width)
            (np.eye(width, dtype=np.float32) + noise).tofile(file)
            nodes.append(helper.make_node("MatMul", [last, tensor.name], [f"p{number}"]))
            nodes.append(helper.make_node("Tanh", [f"p{number}"], [last := f"t{number}"]))
        size = file.tell()
    given = (TensorProto.INT32, [4]) if table_rows else (TensorProto.FLOAT, [4, width])
    inputs = [helper.make_tensor_value_info("x", *given)]
    outputs = [helper.make_tensor_value_info(last, TensorProto.FLOAT, [4, width])]
    graph = helper.make_graph(nodes, "chain", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 17)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    path.write_bytes(model.SerializeToString())
    return size


def step_alone(setup: str, model: Path) -> tuple[float, int]:
    """Seconds, and growth of the peak resident bytes, in a new process after its imports."""
    code = f"""
import pathlib, re, sys, time
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
model = pathlib.Path(sys.argv[1])
{setup}
before, started = peak(), time.perf_counter()
step(*arguments)
print(time.perf_counter() - started, peak() - before)
"""
    # TensorRT prints there too.
    *_, seconds, growth = subprocess.check_output([sys.executable, "-c", code, model]).split()
    for converted in (*model.parent.glob("half.*"), *model.parent.glob("*.weights")):
        converted.unlink()
    return float(seconds), int(growth)


def search_words(model: Path, options: list[str], trials: int = 2) -> list[object]:
    store = model.parent / "store"
    return [*TACTICOPT, "search", model, "--store", store, "--trials", trials, *options]


def megabytes(peaks: dict[str, int]) -> str:
    return ", ".join(f"{kind} {peak / 1e6:.0f} MB" for kind, peak in peaks.items())


def weights(folder: Path, options: list[str]) -> None:
    model = folder / "large.onnx"
    # The worst case is one table. The search is of the last, which is more like a language model.
    for layers, rows in ((1, 150_000), (24, 56_000)):
        size = write_chain(model, layers, width=4096, table_rows=rows)
        print(f"weights: {size / 1e9:.2f} GB, {rows * 4096 * 4 / size:.0%} of them in one table")
        for label, setup in (("read", READ), ("FP16 conversion", CONVERT)):
            seconds, growth = step_alone(setup, model)
            print(f"  {label}: {seconds:.1f} s, {growth / size:.2f}x the weights")
    seconds, peaks = watched(search_words(model, options))
    stored = {file.stat().st_ino: file.stat().st_size for file in folder.glob("store/**/*")}
    print(f"search: {seconds:.0f} s, leaving {sum(stored.values()) / size:.2f}x on disk")
    for kind, peak in peaks.items():
        print(f"  {kind}: {peak / 1e9:.2f} GB, {peak / size:.2f}x the weights")


def rtx(folder: Path, options: list[str]) -> None:
    size = write_chain(model := folder / "large.onnx", layers=24, width=4096, table_rows=56_000)
    for label, setup, pattern in (
        ("conversion and build", BUILD, model.name),
        ("bare build of the converted model", BARE_BUILD, "graphs/fp16-*.onnx"),
    ):
        seconds, growth = step_alone(setup, next(folder.glob(pattern)))
        print(f"{label}: {seconds:.0f} s, {growth / size:.2f}x the weights")


def write_rewritable(path: Path) -> int:
    """A long chain, and beside it a stem, an aliased weight and a ConvTranspose."""
    size = write_chain(path, layers=64, width=2048)
    model, random = onnx.load(path, load_external_data=False), np.random.default_rng(0)
    graph, doubling = model.graph, {"strides": [2, 2]}
    for name, shape in (("stem", (8, 3, 2, 2)), ("up", (8, 8, 2, 2))):
        graph.initializer.append(numpy_helper.from_array(random.random(shape, np.float32), name))
    graph.node.extend(
        [
            helper.make_node("Identity", ["stem"], ["alias"]),
            helper.make_node("Conv", ["picture", "alias"], ["small"], **doubling),
            helper.make_node("ConvTranspose", ["small", "up"], ["large"], **doubling),
        ]
    )
    graph.input.append(helper.make_tensor_value_info("picture", TensorProto.FLOAT, [1, 3, 8, 8]))
    graph.output.append(helper.make_tensor_value_info("large", TensorProto.FLOAT, [1, 8, 8, 8]))
    path.write_bytes(model.SerializeToString())
    return size


def rewrites(folder: Path, options: list[str]) -> None:
    size = write_rewritable(model := folder / "large.onnx")
    source = BuildInput(model, describe_model(model), Request(), (), folder)
    knobs = ["drop_aliases", "subpixel_conv", "fold_stem"]
    print(f"weights: {size / (1 << 30):.2f} GiB")
    for chosen in (knobs, *([knob] for knob in knobs)):
        before, started = psutil.Process().io_counters().write_chars, time.perf_counter()
        path = rewritten_graph(source, dict.fromkeys(chosen, True))
        written = psutil.Process().io_counters().write_chars - before
        applied, seconds = ", ".join(applied_rewrites(path)), time.perf_counter() - started
        print(f"{applied}: wrote {written / size:.4f}x the weights in {seconds:.1f} s")


def nodes(folder: Path, options: list[str]) -> None:
    for count in (2_000, 20_000):
        write_chain(model := folder / f"chain-{count}.onnx", layers=count // 2, width=16)
        for label, setup in (("read", READ), ("FP16 conversion", CONVERT)):
            seconds, growth = min(step_alone(setup, model) for _ in range(3))
            print(f"{count} nodes, {label}: {seconds:.3f} s, {growth / 1e6:.0f} MB")
        seconds, peaks = watched(search_words(model, options, trials=1))
        print(f"{count} nodes, search: {seconds:.1f} s; {megabytes(peaks)}")


def timed(*command: object) -> str:
    """Medians of 7 runs. On a shared machine, the processor's time is the steadier figure."""

    def once() -> tuple[float, float]:
        started, before = time.perf_counter(), sum(os.times()[2:4])
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started, sum(os.times()[2:4]) - before

    wall, processor = map(median, zip(*(once() for _ in range(7)), strict=True))
    return f"{wall:.2f} s, {processor:.2f} s of the processor's"


def write_pooling(path: Path) -> None:
    """A pooling and a product, so that the figures are those of the data's way alone."""
    weight = np.random.default_rng(0).standard_normal((3, _CLASSES), np.float32)
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["colour"], axes=[2, 3], keepdims=0),
        helper.make_node("MatMul", ["colour", "weight"], ["logits"]),
    ]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [_BATCH, 3, _SIDE, _SIDE])]
    outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [_BATCH, _CLASSES])]
    graph = helper.make_graph(
        nodes, "colours", inputs, outputs, [numpy_helper.from_array(weight, "weight")]
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )


def write_pictures(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for number in range(count):
        (place := folder / f"class-{number % _CLASSES:03}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(place / f"{number}.png")


def pictures(folder: Path, options: list[str]) -> None:
    write_pooling(model := folder / "model.onnx")
    for count in (5_000, 50_000):
        write_pictures(inputs := folder / f"val-{count}", count)
        own = ["--inputs", str(inputs), "--preprocess", "imagenet", "--gate", "top1"]
        command = search_words(model, [*own, *options], trials=1)
        seconds, peaks = watched(command)
        cached_s, _ = watched(command)
        print(f"{count} pictures: {seconds:.0f} s; {megabytes(peaks)}; cached in {cached_s:.1f} s")


def store(folder: Path, options: list[str]) -> None:
    write_chain(model := folder / "small.onnx", layers=1, width=16)
    watched([*search_words(model, options), "--name", "first"])
    opened = Store(folder / "store")
    (entry,) = Names(opened).entries("first")
    for number in range(1, 1000):
        checksum = f"{number:08x}" * 8
        other = replace(entry.record.model, sha256=checksum, file_sha256=checksum)
        record = replace(entry.record, model=replace(other, file_name=f"model-{number}.onnx"))
        slot = opened.slot(Key(record.model, record.request, record.target))
        added = slot.add(record, [entry.folder / name for name in record.files])
        Names(opened).set(f"name-{number}", added)
    for label, command in {
        "list": [*TACTICOPT, "list", "--store", opened.root],
        "list --json": [*TACTICOPT, "list", "--store", opened.root, "--json"],
        "load by name": [sys.executable, "-c", LOAD, "first", opened.root],
        "load by model": [sys.executable, "-c", LOAD, model, opened.root],
    }.items():
        print(f"{label}, {len(opened.slots())} entries: {timed(*command)}")


def prompt(folder: Path, options: list[str]) -> None:
    for words in (["--help"], ["search", "--help"]):
        print(f"{' '.join(words)}: {timed(*TACTICOPT, *words)}")
    write_chain(model := folder / "busy.onnx", layers=12, width=2048)
    command, waits = list(map(str, search_words(model, options, trials=1000))), []
    for turn in range(10):
        with subprocess.Popen(
            [*command, "--force"],
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            time.sleep(0.5 + 0.7 * turn)
            process.send_signal(signal.SIGTERM if turn % 2 else signal.SIGINT)
            started = time.perf_counter()
        waits.append(time.perf_counter() - started)
        if process.returncode != 130:
            sys.exit(f"The search exited with {process.returncode}.")
    print(
        f"exit after a signal, at 10 moments: median {median(waits):.2f} s, most {max(waits):.2f} s"
    )


def main() -> None:
    parts = {
        part.__name__: part for part in (weights, rtx, rewrites, nodes, pictures, store, prompt)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--folder", help="Where its files go meanwhile; `weights` needs 12 GB.")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        parts[arguments.part](Path(folder), options)
