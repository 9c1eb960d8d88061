"""Every flag of trtexec 8.5 to 11.1, from its source, and those of tensorrt_rtx's manual.

A name that ends in `=` takes a value. A flag's line here is its account, unless a rule gives
another that depends on its value or on the other flags.
"""

from typing import Literal, NamedTuple

Status = Literal["carried over", "searched", "not needed", "unsupported"]
CARRIED: Status = "carried over"
SEARCHED: Status = "searched"
NOT_NEEDED: Status = "not needed"
UNSUPPORTED: Status = "unsupported"


class Flag(NamedTuple):
    name: str
    takes_value: bool
    status: Status
    note: str


# fmt: off
_CARRIED = {
    """onnx= loadEngine= device= minShapes= optShapes= maxShapes= shapes= profile= useProfile=
    loadInputs= noTF32 int8 fp8 best directIO inputIOFormats= outputIOFormats= layerPrecisions=
    layerOutputTypes= tacticSources= timingCacheFile= plugins= staticPlugins= dynamicPlugins=
    setPluginsToSerialize= sparsity= versionCompatible vc excludeLeanRuntime refit stripWeights
    weightless stripAllWeights hardwareCompatibilityLevel= allowWeightStreaming
    weightStreamingBudget= useDLACore= allowGPUFallback preview= noCudaGraph tuneBuildRoutes=
    tuneBuildRouteFile= setBuildRoute= tuningTimeOut= accuracyAlgorithm= accuracyThreshold=""": "",
}
_SEARCHED = {
    "fp16": "To try nothing else, add --precision fp16",
    "bf16": "To try nothing else, add --precision bf16",
    "stronglyTyped": "TensorRT 10 tries both typings; to fix it, add --set strongly_typed=on",
    "useCudaGraph rtxCudaGraphStrategy=": "Engines are timed with and without a CUDA graph",
    "calib=": "The cache's scales are not taken over: several calibrations of --inputs are tried",
    "heuristic": "To fix it, add --set tactic_heuristic=on",
    "useGpu": "To fix it, add --set target_architecture=current",
    """avgTiming= minTiming= builderOptimizationLevel= maxAuxStreams= maxTactics= workspace=
    memPoolSize= tilingOptimizationLevel= l2LimitForTiling= specializeStrategyDS=""": "",
}
_NOT_NEEDED = {
    "saveEngine=": "The store keeps the winner, and export copies it out",
    "runtimeCacheFile=": "The store keeps the runtime cache with the engine",
    "explicitBatch explicitPrecision batch= maxBatch=": "An ONNX model has these in its graph",
    "int4": "It quantizes nothing, and only lets plugins have INT4 inputs and outputs",
    "precisionConstraints=": "Layer precisions need no flag to take effect",
    "minShapesCalib= optShapesCalib= maxShapesCalib= calibProfile=":
        "Calibration runs at the shapes of --inputs",
    "buildOnly skipInference": "A search has to run its engines to choose among them",
    "noBuilderCache noCompilationCache": "Each candidate starts from an empty timing cache",
    "profilingVerbosity= nvtxMode=": "Engines keep their layers' details, and run without tracing",
    "nativeInstanceNorm ni": "The parser's default, which is native from TensorRT 10 on",
    "warmUp= iterations= avgRuns= duration= sleepTime=":
        "Timing warms up until it is stable, and goes on until it is decided",
    "idleTime=": "To time at a frame rate, use bench --interval",
    "percentile=": "The median, p90 and p99 are reported; --objective p99 ranks by the last",
    "noDataTransfers includeDataTransfers exposeDMA": "Transfers are always timed apart",
    "useSpinWait noSpinWait threads": "Latency is taken from CUDA events, on the GPU's clock",
    "infStreams= streams=":
        "The engine is the same: plan finds the best number, and load takes it as contexts",
    "exportTimes=": "The record keeps the race's samples, and bench --samples saves more",
    """dumpProfile exportProfile= separateProfileRun dumpLayerInfo exportLayerInfo=""":
        "profile lists the layers with their times, also as --json",
    "dumpOptimizationProfile": "show lists the shapes",
    "dumpOutput exportOutput= dumpRawBindingsToFile":
        "Every candidate's outputs are checked; for the arrays, call tacticopt.load",
    "loadRefOutputs= refPair=": "ONNX Runtime computes the reference outputs",
    "continue tuningCacheFile= tuningResultFile=": "The store keeps every trial, and resumes",
    "tuningSearch=": "Routes are tried alone, and then those that gained together",
    "verbose v monitorMemory timeDeserialize timeRefit dumpRefit help h helpBuildRoute":
        "It only adds to trtexec's log",
    "asyncFileReader": "It changes only how trtexec reads the file",
    "allocationStrategy= useRuntime= runtimePlatform= persistentCacheRatio=":
        "That is the default",
}
_UNSUPPORTED = {
    "deploy= model= output= uff= uffInput= uffNHWC": "Only ONNX is read: convert the model first",
    """safe restricted consistency dumpKernelText safetyPlugins= remoteAutoTuningConfig= cpuOnly
    serialized= std buildDLAStandalone""":
        "Such an engine runs outside the standard runtime, so it cannot be checked or timed",
    "computeCapabilities=": "An engine is built for this GPU, or for the default architectures",
    "layerDeviceTypes=": "With --gpu-fallback, TensorRT chooses which layers leave the DLA",
    """pluginInstanceNorm pi uint8AsymmetricQuantizationDLA reportCapabilityDLA adjustForDLA
    enablePluginOverride ignoreParsedPluginLibs""": "The ONNX parser runs with its default flags",
    "distributiveIndependence decomposableAttentions= errorOnTimingCacheMiss":
        "No option sets this in the builder",
    "markDebug= markUnfusedTensorsAsDebugTensors saveDebugTensors= saveAllDebugTensors=":
        "To find the tensor that goes wrong, use verify --locate",
    "leanDLLPath= tempdir= tempfileControls= useManagedMemory":
        "Engines run in the full runtime, with its defaults and plain device memory",
    "atol= rtol=": "No gate counts elements: see --gate and --tolerance",
    "refitFromOnnx": "For new weights in a refittable entry, use rebuild",
    "saveAllEngines": "The store keeps only the finalists",
    "dryRun getPlanVersionOnly": "Only trtexec prints this",
}
# fmt: on

FLAGS = {
    flag.name.lower(): flag
    for status, table in (
        (CARRIED, _CARRIED),
        (SEARCHED, _SEARCHED),
        (NOT_NEEDED, _NOT_NEEDED),
        (UNSUPPORTED, _UNSUPPORTED),
    )
    for names, note in table.items()
    for name in names.split()
    for flag in [Flag(name.removesuffix("="), name.endswith("="), status, note)]
}


def find_flag(word: str) -> Flag | None:
    """The flag that a word such as `--avgTiming=8` names, in any case."""
    return FLAGS.get(word.partition("=")[0].lstrip("-").lower()) if word[:1] == "-" else None


def dashed(name: str) -> str:
    return f"-{name}" if len(name) == 1 else f"--{name}"
