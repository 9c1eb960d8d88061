"""trtexec lines, as commands of ours."""

import json
import shlex

import onnx
import pytest

from tacticopt.backends.tensorrt import knobs
from tacticopt.cli.main import cli, main
from tacticopt.cli.trtexec.flags import FLAGS
from tacticopt.core.records.knobs import Knob
from tests import cases
from tests.cases import INT64, node, value

# Every flag that sampleOptions.cpp reads, in any release from 8.5 to 11.1.
NVIDIAS = """
accuracyAlgorithm accuracyThreshold adjustForDLA allocationStrategy allowGPUFallback
allowWeightStreaming asyncFileReader atol avgRuns avgTiming batch best bf16 buildDLAStandalone
buildOnly builderOptimizationLevel calib calibProfile consistency continue cpuOnly
decomposableAttentions deploy device directIO distributiveIndependence dryRun dumpKernelText
dumpLayerInfo dumpOptimizationProfile dumpOutput dumpProfile dumpRawBindingsToFile dumpRefit
duration dynamicPlugins enablePluginOverride errorOnTimingCacheMiss excludeLeanRuntime explicitBatch
explicitPrecision exportLayerInfo exportOutput exportProfile exportTimes exposeDMA fp16 fp8
getPlanVersionOnly h hardwareCompatibilityLevel help helpBuildRoute heuristic idleTime
ignoreParsedPluginLibs includeDataTransfers infStreams inputIOFormats int4 int8 iterations
l2LimitForTiling layerDeviceTypes layerOutputTypes layerPrecisions leanDLLPath loadEngine loadInputs
loadRefOutputs markDebug markUnfusedTensorsAsDebugTensors maxAuxStreams maxBatch maxShapes
maxShapesCalib maxTactics memPoolSize minShapes minShapesCalib minTiming model monitorMemory
nativeInstanceNorm ni noBuilderCache noCompilationCache noCudaGraph noDataTransfers noSpinWait
noTF32 nvtxMode onnx optShapes optShapesCalib output outputIOFormats percentile persistentCacheRatio
pi pluginInstanceNorm plugins precisionConstraints preview profile profilingVerbosity refPair refit
refitFromOnnx remoteAutoTuningConfig reportCapabilityDLA restricted rtol runtimePlatform safe
safetyPlugins saveAllDebugTensors saveAllEngines saveDebugTensors saveEngine separateProfileRun
serialized setBuildRoute setPluginsToSerialize shapes skipInference sleepTime sparsity staticPlugins
std streams stripAllWeights stripWeights stronglyTyped tacticSources tempdir tempfileControls
threads tilingOptimizationLevel timeDeserialize timeRefit timingCacheFile tuneBuildRouteFile
tuneBuildRoutes tuningCacheFile tuningResultFile tuningSearch tuningTimeOut uff uffInput uffNHWC
uint8AsymmetricQuantizationDLA useCudaGraph useDLACore useManagedMemory useProfile useRuntime
useSpinWait v vc verbose versionCompatible warmUp weightStreamingBudget weightless workspace
"""
VALUES = {
    **dict.fromkeys(("minShapes", "optShapes", "maxShapes", "shapes"), "x:1x3"),
    **dict.fromkeys(("inputIOFormats", "outputIOFormats"), "fp16:chw"),
    **dict.fromkeys(("layerPrecisions", "layerOutputTypes"), "a:fp32"),
    **dict.fromkeys(("preview", "tacticSources"), "-CUDNN"),
    **dict.fromkeys(("tuneBuildRoutes", "setBuildRoute"), "-a=b"),
    "memPoolSize": "workspace:1",
    "hardwareCompatibilityLevel": "ampere+",
    "sparsity": "enable",
    "useProfile": "0",
}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*words, status=0):
        with pytest.raises(SystemExit) as ended:
            main(list(words))
        assert ended.value.code == status
        return capsys.readouterr()

    return command


@pytest.fixture
def translate(run):
    """Also checks that the commands parse."""

    def answer(line):
        found = json.loads(run("from-trtexec", "--json", "--", *shlex.split(line)).out)
        for program, name, *words in (found["command"], *found["then"]):
            assert program == "tacticopt"
            assert not cli.commands[name].make_context(name, words).args
        return found

    return answer


@pytest.mark.parametrize("subject", ["--onnx=m.onnx", "--loadEngine=m.plan"])
def test_every_flag_of_every_release_is_accounted_for(translate, subject):
    for name in NVIDIAS.split():
        flag, dashed = FLAGS[name.lower()], f"-{name}" if len(name) == 1 else f"--{name}"
        word = f"{dashed}={VALUES.get(name, 1)}" if flag.takes_value else dashed
        (account,) = (a for a in translate(f"{subject} {word}")["flags"] if a["flag"] == dashed)
        assert account["note"], name


@pytest.mark.parametrize(
    ("flags", "options", "unsupported"),
    [
        ("--fp16 --avgTiming=8 --memPoolSize=workspace:2G --useCudaGraph --verbose", "", ""),
        ("--optShapes=x:8x3x224x224", "--opt-shapes x:8x3x224x224", ""),
        ("""--shapes="'in:0':2x3,s:" """, """--shapes "'in:0':2x3,s:scalar" """, ""),
        ("--optShapes=x:8 --shapes=x:8,y:2", "--opt-shapes x:8 --shapes y:2", ""),
        (
            "--minShapes=x:1 --maxShapes=x:8 --shapes=x:2",
            "--min-shapes x:1 --max-shapes x:8 --serve x:2",
            "",
        ),
        (
            "--profile=0 --minShapes=x:1x9 --optShapes=x:2x9 --maxShapes=x:4x9 "
            "--profile=1 --optShapes=x:8x5 --useProfile=1",
            "--min-shapes x:1x5 --opt-shapes x:8x5 --max-shapes x:8x9 --serve x:2x9 --serve x:8x5",
            "",
        ),
        ("--noTF32", "--precision fp32", ""),
        ("--noTF32 --fp16", "--precision fp16,fp32", ""),
        ("--best --calib=c.cache", "--precision fp16,bf16,int8,tf32,fp32", ""),
        ("--directIO --outputIOFormats=hwc", "--output-format hwc --set direct_io=on", ""),
        ("--directIO --int4 --calib=c.cache", "", ""),
        ("--fp8 --loadInputs=x:x.bin", "--precision fp16,fp8,tf32,fp32 --inputs x:x.bin", ""),
        ("--inputIOFormats=fp32:chw,int32:chw --outputIOFormats=chw+hwc", "", ""),
        ("--inputIOFormats=fp16:hwc8", "--input-type fp16 --input-format hwc8", ""),
        ("--outputIOFormats=hwc", "--output-format hwc", ""),
        ("--inputIOFormats=int8:chw32", "", "--inputIOFormats"),
        ("--inputIOFormats=fp16:chw,fp32:chw", "", "--inputIOFormats"),
        (
            "--precisionConstraints=obey --layerPrecisions=a:fp32,b[1]*:bf16,*:fp16,c:int32",
            "--layer-precision *=fp16 --layer-precision b[[]1]*=bf16 --layer-precision a=fp32",
            "",
        ),
        (
            "--layerPrecisions=a:fp32,b:int8 --layerOutputTypes=a:fp16",
            "--layer-precision a=fp32",
            "--layerPrecisions --layerOutputTypes",
        ),
        ("--vc --excludeLeanRuntime", "--version-compatible --exclude-lean-runtime", ""),
        ("--excludeLeanRuntime --allowGPUFallback --useDLACore=-1 --sparsity=disable", "", ""),
        ("--useDLACore=1 --allowGPUFallback", "--dla-core 1 --gpu-fallback", ""),
        ("--stripAllWeights --refit", "--refit --strip-weights", ""),
        ("--sparsity=force", "--sparsity", "--sparsity"),
        (
            "--hardwareCompatibilityLevel=sameComputeCapability",
            "--hardware-compatibility same-compute-capability",
            "",
        ),
        (
            "--allowWeightStreaming --weightStreamingBudget=2048",
            "--weight-streaming --weight-budget 2KiB",
            "",
        ),
        ("--weightStreamingBudget=-1", "", "--weightStreamingBudget"),
        (
            "--plugins=a.so --dynamicPlugins=b.so --setPluginsToSerialize=b.so",
            "--plugin a.so --plugin b.so --embed-plugins",
            "",
        ),
        ("--tacticSources=-cublasLt,+CUDNN", "--tactic-sources=-CUBLAS_LT,+CUDNN", ""),
        ("--preview=-profileSharing0806", "--preview=-profileSharing0806", ""),
        (
            "'--tuneBuildRoutes=-a=[b|c] -d=e' --tuningTimeOut=60",
            "'--build-route=-a=[b|c] -d=e' --budget 60s",
            "",
        ),
        ("--accuracyAlgorithm=cos --accuracyThreshold=1e-3", "--gate cosine --tolerance 1e-3", ""),
        ("--accuracyThreshold=0.1", "", "--accuracyThreshold"),
        ("--device=1 --noCudaGraph --useRuntime=full", "--device 1 --no-cuda-graph", ""),
        ("--timingCacheFile=t.cache --budget 5m", "--timing-cache t.cache --budget 5m", ""),
        ("--memPoolSize=dlaSRAM:1,workspace:64", "", "--memPoolSize"),
        ("--runtimePlatform=WindowsAMD64 --safe --fp61=1", "", "--runtimePlatform --safe --fp61"),
    ],
)
def test_flags_become_options(translate, flags, options, unsupported):
    found = translate(f"--onnx=m.onnx {flags}")
    assert found["command"] == ["tacticopt", "search", "m.onnx", *shlex.split(options)]
    assert found["unsupported"] == unsupported.split()


@pytest.mark.parametrize(
    "line",
    [
        "trtexec --onnx=m.onnx --noTF32",
        "CUDA_VISIBLE_DEVICES=0 sudo /usr/src/tensorrt/bin/trtexec --onnx m.onnx --noTF32",
        "'&&&&' RUNNING TensorRT.trtexec '[TensorRT v8503]' '#' ./trtexec --onnx=m.onnx --noTF32",
        "'trtexec --onnx=\"m.onnx\" \\\n  --noTF32 2>&1 | tee --append log'",
        r"'C:\TensorRT\bin\trtexec.exe --onnx=m.onnx ^ --notf32'",
        *(
            f"'cd models; trtexec --onnx=m.onnx --noTF32{ending}'"
            for ending in (";", ">log", "; echo done", " # build it", "|tee log", "&& ls", " 2>x")
        ),
        *(f"'{program} --onnx=m.onnx --noTF32'" for program in ("!trtexec", "${TRTEXEC}")),
        "docker run --rm image bash -c 'trtexec --onnx=m.onnx --noTF32'",
        "'docker run --rm image bash -c \"trtexec --onnx=m.onnx --noTF32\"'",
        "'trtexec --onnx=m.onnx \\\n  # --int8 \\\n  --noTF32'",
        "tensorrt_rtx \u2013onnx=m.onnx \u2013noTF32",
    ],
)
def test_a_line_is_read_however_it_was_pasted(translate, line):
    assert translate(line) == translate("--onnx=m.onnx --noTF32")


def test_an_engine_of_any_name_is_exported_as_a_file(translate):
    (export,) = translate("--onnx=m.onnx --saveEngine=m.bin")["then"]
    assert export[-1] == "m.bin.engine"


def test_formats_go_by_the_order_of_the_models_inputs(translate, run, tmp_path):
    inputs = [value("a", [1, 8, 2, 2]), value("ids", [1], INT64), value("b", [1, 8, 2, 2])]
    model = cases.model([node("Add", ["a", "b"], "y")], inputs, [value("y", [1, 8, 2, 2])], [])
    onnx.save(model, tmp_path / "m.onnx")
    found = translate("--onnx=m.onnx --inputIOFormats=fp32:hwc,int64:chw,fp16:chw")
    assert found["command"][3:] == ["--input-format", "a=hwc", "--input-type", "b=fp16"]
    assert translate("--onnx=m.onnx --outputIOFormats=int32:chw")["unsupported"]
    files = "--onnx=m.onnx --loadInputs=a:a.bin,ids:ids.bin,b:b.bin"
    assert translate(f"{files} --inputIOFormats=fp32:chw,int64:chw,fp32:chw")["unsupported"] == []
    for line in (f"{files} --inputIOFormats=chw,chw,fp16:chw", files.removesuffix(",b:b.bin")):
        found = translate(line)
        assert (found["unsupported"], "--inputs" in found["command"]) == (["--loadInputs"], False)
    refused = run("from-trtexec", "--onnx=m.onnx", "--inputIOFormats=chw,hwc", status=2)
    assert "2 formats for 3 inputs" in refused.err


def test_the_advice_for_a_searched_flag_is_a_knob_with_its_value(translate):
    found = translate(
        "--onnx=m --avgTiming=8 --minTiming=2 --builderOptimizationLevel=5 --maxAuxStreams=0 "
        "--maxTactics=9 --tilingOptimizationLevel=2 --l2LimitForTiling=1048576 --workspace=512 "
        "--heuristic --stronglyTyped --useGpu --specializeStrategyDS=eager"
    )
    by_name = {each.name: each for each in vars(knobs).values() if isinstance(each, Knob)}
    advice = [each["note"].partition("--set ")[2].split("=") for each in found["flags"][1:]]
    values = [by_name[name].parse(text) for name, text in advice]
    assert values == [8, 2, 5, 0, 9, "moderate", "1MiB", "512MiB", True, True, "current", "eager"]


def test_a_loaded_engine_is_benched(translate):
    found = translate("--loadEngine=m.plan --shapes=x:2 --useCudaGraph --vc --fp16 --dumpProfile")
    expected = "tacticopt bench m.plan --shapes x:2 --cuda-graph --allow-host-code"
    assert (found["command"], found["then"]) == (
        expected.split(),
        [["tacticopt", "profile", "m.plan"]],
    )


@pytest.mark.parametrize("name", ["--name mine", "--name=mine"])
def test_the_export_afterwards_takes_the_named_entry(translate, name):
    (export,) = translate(f"--onnx=m.onnx --saveEngine=m.plan {name} --backend cpu")["then"]
    assert export[1:5] == ["export", "mine", "--backend", "cpu"]


def test_the_answer_can_be_pasted_into_a_shell(run):
    name = "-a; $(b)\n.onnx"
    text = run("from-trtexec", "--", "--fp16", f"--onnx={name}", "--saveEngine=a\nb", "--x\ny").out
    assert shlex.split(text, comments=True) == ["tacticopt", "search", f"./{name}"]


@pytest.mark.parametrize(
    "words",
    [
        ["--onnx=m.onnx", "--int8", "--optShapes=x:8", "--safe"],
        ["trtexec", "--onnx=m.onnx", "--shapes", "x:8"],
        ["m.onnx", "--sparsity=enable", "--trials", "2"],
        ["trtexec --onnx=m.onnx --fp16"],
    ],
)
def test_search_gives_the_same_answer(run, translate, words):
    assert run("from-trtexec", "--", *words).out in run("search", *words, status=2).err
    refusal = json.loads(run("search", *words, "--json", status=2).out)
    assert refusal.items() >= translate(shlex.join(words)).items()


def test_searchs_own_mistakes_are_not_blamed_on_trtexec(run):
    assert "--budget" in run("search", "m.onnx", "--refit", "--budgte", "1m", status=2).err
    own = run("search", "--loadEngine=m.plan", "--budget", "1m", "--backend=cpu", status=2).err
    assert "tacticopt bench m.plan --backend=cpu\n" in own
    assert "--min-shapes" in run("search", "m.onnx", "--trt-min-shapes", "x:[1]", status=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fp16", "names no model"),
        ("--onnx=", "has no value"),
        ("--onnx=my model.onnx", "neither a flag"),
        ("'--onnx=\"m.onnx --fp16'", "Check its quotes"),
        ("--onnx=m --avgTiming=many", "cannot be 'many'"),
        ("--onnx=m --memPoolSize=workspace:lots", "cannot be 'lots'"),
        ("--onnx=m --shapes=1x3", "not an input's name with a shape"),
        ("--onnx=m --optShapes=x:1 --optShapes=y:1", "given twice"),
        ("--onnx=m --optShapes=x:1 --profile=1 --optShapes=x:1x2", "same ranks"),
        ("--onnx=m --useProfile=3", "cannot be '3'"),
        ("--onnx=m --inputIOFormats=fp16:nchw", "Did you mean 'chw'"),
        ("--onnx=m --layerPrecisions=fp32", "NAME:fp32"),
    ],
)
def test_a_line_that_trtexec_would_refuse_is_explained(run, flags, message):
    assert message in run("from-trtexec", "--", *shlex.split(flags), status=2).err


def test_the_printed_commands_do_the_lines_work(run, translate, tuned, tmp_path):
    shapes = "--minShapes=x:1x16 --optShapes=x:4x16 --maxShapes=x:8x16"
    found = translate(f"trtexec --onnx={tuned.model} {shapes} --saveEngine=out.plan --store store")
    searched = run(*found["command"][1:], "--backend", "cpu", "--trials", "1", "--json")
    assert json.loads(searched.out)["status"] == "cached"
    run(*found["then"][0][1:])
    assert (tmp_path / "out.plan").read_bytes() == tuned.engine.read_bytes()


@pytest.mark.parametrize(
    ("case", "flags", "status", "words"),
    [
        ("plain", "--calib=c --int8", "searched", "calibrations of --inputs"),
        ("plain", "--calib=c --best", "searched", "calibrations of --inputs"),
        ("plain", "--calib=c --fp8", "not needed", "without --int8"),
        ("plain", "--calib=c --int8 --stronglyTyped", "not needed", "with --stronglyTyped"),
        ("qdq_int8", "--calib=c --int8", "not needed", "own Q/DQ"),
        ("plain", "--int4", "not needed", "quantizes nothing"),
        ("plain", "--int4 --staticPlugins=a.so", "searched", "strongly_typed=on"),
        ("plain", "--directIO", "not needed", "--set direct_io=on"),
    ],
)
def test_a_flag_means_what_it_does_in_trtexec(translate, model, case, flags, status, words):
    accounts = translate(f"--onnx={model(case)} {flags}")["flags"]
    (own,) = (each for each in accounts if flags.startswith(each["flag"]))
    assert (own["status"], words in own["note"]) == (status, True)


def test_int8_with_no_ranges_is_called_what_it_is(translate, model):
    for flags, is_made_up in (("--int8", True), ("--int8 --calib=c", False), ("--fp16", False)):
        notes = translate(f"--onnx={model('plain')} {flags}")["notes"]
        assert any("makes up its INT8 ranges" in note for note in notes) == is_made_up
