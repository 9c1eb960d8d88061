"""Every name and enum that we use, against the real bindings of TensorRT 8.6, 10.16 and 11.4."""

import ast
from fnmatch import fnmatch
from functools import cache

import pytest

from tacticopt.backends.choice import is_installed
from tests.backends.tensorrt import bindings
from tests.conftest import ROOT, run_python, skip_outside_ci

pytestmark = [pytest.mark.downloads, pytest.mark.xdist_group("bindings")]

EVERYWHERE = {
    "precision",
    "avg_timing_iterations",
    "workspace",
    "optimization_level",
    "fold_stem",
    "aux_streams",
    "tactic_sources",
    "direct_io",
    "forms",
    "cuda_graph",
}
SINCE_10 = {"tiling", "l2_tiling_limit", "max_tactics"}
# Variables that hold TensorRT's objects, by this package's convention.
HOLDERS = set(
    "trt builder config network parser profile tensor engine context runtime runtime_config "  # noqa: SIM905
    "runtime_cache".split()
)


@cache
def report(version):
    if reason := bindings.why_unavailable(version):
        (pytest.skip if "Python" in reason else skip_outside_ci)(reason)
    folder = bindings.prepare(version)
    command = ("-m", "tests.backends.tensorrt.exercise_api", "tensorrt_bindings", "tensorrt")
    return run_python(*command, PYTHONPATH=f"{ROOT}:{folder}", LD_LIBRARY_PATH=str(folder)).json


@pytest.mark.parametrize(
    ("version", "own_knobs", "precisions"),
    [
        ("8.6", {"min_timing_iterations"}, ["fp16", "tf32"]),
        ("10.16", {*SINCE_10, "strongly_typed"}, ["fp16", "bf16", "tf32"]),
        ("11.4", SINCE_10, ["fp16", "bf16", "tf32"]),
    ],
)
def test_each_version_is_offered_the_knobs_that_it_has(version, own_knobs, precisions):
    found = report(version)
    assert set(found["knobs"]) == EVERYWHERE | own_knobs
    assert found["knobs"]["precision"] == precisions
    has_min_find = "min_timing_iterations" in own_knobs
    assert found["repeat_best"] is not has_min_find
    assert any("removed min-find" in notice for notice in found["notices"]) is not has_min_find
    assert found["loads_plugins"]


@pytest.mark.parametrize("version", bindings.REQUIREMENTS)
def test_every_value_of_every_knob_changes_the_build_and_none_shares_a_cache(version):
    found = report(version)
    for knob, values in found["knobs"].items():
        configs = [str(found["configs"][f"{knob}={value}"]) for value in values]
        # Those two are not the builder's.
        assert len(set(configs)) == (1 if knob in ("forms", "cuda_graph") else len(values)), knob
    assert {config["cache"] for config in found["configs"].values()} == {""}


@pytest.mark.parametrize(
    ("version", "flags", "model"),
    [
        ("8.6", ["FP16", "TF32"], "unnamed_dims.onnx"),
        ("10.16", ["FP16", "TF32"], "unnamed_dims.onnx"),
        ("11.4", ["TF32"], "fp16-*.onnx"),
    ],
)
def test_precision_is_a_flag_or_a_converted_graph(version, flags, model):
    configs = report(version)["configs"]
    assert configs["precision=fp16"]["flags"] == flags
    assert fnmatch(configs["precision=fp16"]["model"], model)
    assert configs["precision=fp32"]["flags"] == []


@pytest.mark.parametrize("version", bindings.REQUIREMENTS)
def test_runners_up_are_listed_forced_and_checked(version):
    assert report(version)["steered"] == {
        "ranked": ["kernel_1 kernel_3 kernel_2"],
        "forced": ["kernel_3"],
        "cache": "ptrt full",
        "unheeded": ["gone"],
        "by_cache": version != "8.6",
    }


@pytest.mark.parametrize("version", bindings.REQUIREMENTS)
def test_a_weakly_typed_network_holds_a_nodes_layers_to_fp32_but_not_its_weights(version):
    expected = [] if version == "11.4" else ["huge_node", "(huge_node)"]
    assert report(version)["in_fp32"] == expected


@pytest.mark.parametrize("version", bindings.REQUIREMENTS)
def test_a_trace_has_more_outputs_and_a_barrier_has_not(version):
    assert report(version)["repaired"] == [[["y", "huge"], False], [["y"], True]]


@pytest.mark.parametrize("version", bindings.REQUIREMENTS)
def test_routes_are_listed_and_set_where_they_exist(version):
    listed = [{"name": "-fuse", "values": ["on", "off"], "default": "on"}]
    assert report(version)["routes"] == (version == "11.4" and ["-fuse=off", listed])


@pytest.mark.parametrize("version", bindings.REQUIREMENTS)
def test_a_parser_that_would_misread_a_shorthand_never_sees_it(version):
    assert report(version)["restates"] == (version == "8.6")


@pytest.mark.parametrize("version", bindings.REQUIREMENTS)
def test_direct_io_states_the_format_of_every_tensor(version):
    assert report(version)["direct"] == [True, [1, 1]]


@pytest.mark.parametrize("version", bindings.REQUIREMENTS)
def test_four_bits_have_their_own_names_and_are_strongly_typed(version):
    int4, fp4 = report(version)["four_bits"].values()
    if version == "8.6":
        assert ("TensorRT 10.0" in int4, "TensorRT 10.8" in fp4) == (True, True)
    else:
        assert (int4, fp4) == ([["int4"], True, []], [["fp4"], True, []])


@pytest.mark.parametrize("version", bindings.REQUIREMENTS)
def test_a_python_plugin_is_compiled_ahead_of_time_where_it_can_be(version):
    assert report(version)["prefers_aot"] == (None if version == "8.6" else [False, True])


def test_tensorrt_8_takes_back_the_weights_that_its_own_bindings_give():
    assert report("8.6")["refitted_layers"] == {"KERNEL": [1, 2, 3], "BIAS": []}


VERSIONS = tuple(bindings.REQUIREMENTS)
NATIVE = "NATIVE_INSTANCENORM"
DLA = ["DLA", "FP16", "GPU_FALLBACK", "core 1"]
OBEY = "OBEY_PRECISION_CONSTRAINTS"
FP32_STEM = ["(a0_node) FLOAT", "(stem_node) FLOAT", OBEY, "a0_node FLOAT", "stem_node FLOAT"]
# For 8.6, 10.16 and 11.4: what is set, or words of the refusal. 11 is always strongly typed.
FEATURES = {
    "sparsity": [["SPARSE_WEIGHTS"]] * 3,
    "version": [[NATIVE, "VERSION_COMPATIBLE", "host code"]] * 3,
    "no lean runtime": [["EXCLUDE_LEAN_RUNTIME", NATIVE, "VERSION_COMPATIBLE"]] * 3,
    "ampere": [["AMPERE_PLUS", NATIVE]] * 3,
    "same": ["10.9 or later", *[[NATIVE, "SAME_COMPUTE_CAPABILITY"]] * 2],
    "refit": [["REFIT"]] * 3,
    "strip": ["10.0 or later", ["STRIP_PLAN"], ["STRIP_PLAN"]],
    "stream": ["10.1 or later", ["WEIGHT_STREAMING", "strong"], ["WEIGHT_STREAMING"]],
    "format": [["HWC"]] * 3,
    "fp32 layer": [FP32_STEM, FP32_STEM, []],
    "fp16 layer": [["(stem_node) HALF", "FP16", OBEY, "stem_node HALF"], ["strong"], []],
    "dla": [DLA, DLA, ["DLA", "GPU_FALLBACK", "core 1", "fp16 graph"]],
    "third dla": ["no DLA core 2"] * 3,
    "preview": [["PROFILE_SHARING_0806"], ["PROFILE_SHARING_0806"], "no preview feature"],
    "embed": [["host code"]] * 3,
}


@pytest.mark.parametrize("version", VERSIONS)
def test_each_feature_is_set_and_loaded_or_else_refused_before_a_build(version):
    for name, found in report(version)["features"].items():
        expected = FEATURES[name][VERSIONS.index(version)]
        if isinstance(expected, str):
            assert expected in found, name
        else:
            assert found == sorted(expected + ["strong"] * (version == "11.4")), name


def test_fp16_and_fp32_layers_are_kept_out_of_one_fusion():
    assert report("8.6")["mixes"] == {
        "fp32 activation": [["middle0_node"], ["up0 HALF to FLOAT for middle0_node"]],
        "fp32 activation behind an addition": [
            ["sum0_node", "a1_node"],
            ["down0 HALF to FLOAT for sum0_node"],
        ],
        "fp32 convolution": [["stem_node", "a0_node"], []],
        "fp32 convolution before an addition": [
            ["down0_node", "sum0_node", "a1_node"],
            ["a0 HALF to FLOAT for sum0_node"],
        ],
    }


def test_tensorrt_10_builds_strongly_typed_where_the_model_needs_it_or_the_search_tries_it():
    weak, strong = [False, ["FP16"]], [True, []]
    expected = {"fp32 model": weak, "fp16 model": strong, "attention": strong, "fp8": strong}
    ruled = {
        "a rule": [False, ["FP16", OBEY]],
        "a rule and int8": [False, ["FP16", "INT8", "PREFER_PRECISION_CONSTRAINTS"]],
    }
    assert report("10.16")["typings"] == expected | ruled
    assert report("8.6")["typings"] == dict.fromkeys([*expected][:3], weak) | ruled
    configs = report("10.16")["configs"]
    assert configs["strongly_typed=True"]["network"] != configs["strongly_typed=False"]["network"]


def test_no_name_in_the_source_escapes_these_checks():
    if not is_installed("tensorrt-rtx"):
        skip_outside_ci("needs TensorRT-RTX")
    rtx = run_python(
        "-m", "tests.backends.tensorrt.exercise_api", "tensorrt_rtx", "tensorrt-rtx"
    ).json
    checked = {name for each in (rtx, *map(report, bindings.REQUIREMENTS)) for name in each["used"]}
    written = set()
    for path in (ROOT / "tacticopt/backends/tensorrt").rglob("*.py"):
        # Those are for RTX alone, and are tested with the real one.
        if path.name == "unsupported.py":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                holder = getattr(node.value, "id", None) or getattr(node.value, "attr", "")
                if holder.lstrip("_") in HOLDERS and ast.unparse(node.value) not in (
                    "plan.engine",
                    "self._plan.engine",
                ):
                    written.add(node.attr)
    assert len(written) > 60
    # It needs a plugin library; the report's `loads_plugins` looks it up.
    assert written - checked == {"IPluginRegistry"}
