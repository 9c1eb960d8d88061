"""TensorRT's knobs, as data."""

from tacticopt.backends.tensorrt.library import LIBRARY_SOURCES
from tacticopt.core.records.knobs import (
    BUCKET_PROFILES,
    CUDA_GRAPH,
    FORMS,
    QUANTIZE_ATTENTION,
    STRONGLY_TYPED,
    Knob,
)

AVERAGING = Knob(
    "avg_timing_iterations",
    "Runs averaged into one timing of a tactic",
    (1, 4, 8, 16, 32),
    default=1,
    expert=8,
    leads=(16,),
    bounds=(1, 1024),
)
MIN_FIND = Knob(
    "min_timing_iterations",
    "Averaged timings of a tactic, of which the least counts",
    (1, 2, 4, 8),
    default=1,
    leads=(4,),
    bounds=(1, 1024),
)
WORKSPACE = Knob(
    "workspace",
    "Scratch memory that a tactic may use",
    ("default", "16MiB", "256MiB", "1GiB"),
    default="default",
    leads=("256MiB",),
    takes_sizes=True,
)
OPTIMIZATION_LEVEL = Knob(
    "optimization_level",
    "How widely the builder looks for kernels",
    (2, 3, 4, 5),
    default=3,
    leads=(5,),
    bounds=(0, 5),
)
AUX_STREAMS = Knob(
    "aux_streams",
    "Extra streams on which independent layers may overlap",
    ("auto", 0, 2),
    default="auto",
    leads=(0, 2),
    bounds=(0, 64),
)
TACTIC_SOURCES = Knob(
    "tactic_sources",
    "Tactic sources to turn off",
    ("default", "no-edge-mask", "no-jit", "no-libraries"),
    default="default",
)
TACTIC_HEURISTIC = Knob(
    "tactic_heuristic",
    "Time only the tactics that a heuristic favours",
    (False, True),
    default=False,
    leads=(True,),
)
TILING = Knob(
    "tiling",
    "Effort spent on tiling work to fit the L2 cache",
    ("none", "fast", "moderate", "full"),
    default="none",
    leads=("moderate",),
)
L2_TILING_LIMIT = Knob(
    "l2_tiling_limit",
    "The part of the L2 cache that tiling may count on",
    ("default", "4MiB", "16MiB"),
    default="default",
    takes_sizes=True,
    needs=TILING.name,
)
DIRECT_IO = Knob(
    "direct_io",
    "Forbid reformatting between the layers and the engine's inputs and outputs",
    (False,),
    default=False,
    # It only takes choices away from the builder.
    on_request=(True,),
)
MAX_TACTICS = Knob(
    "max_tactics",
    "The most tactics that are timed for a layer",
    ("auto", 32, 1024),
    default="auto",
    bounds=(1, 1 << 20),
)
TYPING = Knob(
    STRONGLY_TYPED,
    "Take each layer's type from the graph, and not from the builder's flags",
    (False, True),
    default=False,
    leads=(True,),
    is_structural=True,
)
SPARSE_WEIGHTS = Knob(
    "sparse_weights",
    "Allow sparse tensor core kernels for weights that are pruned 2:4",
    (False, True),
    default=False,
    leads=(True,),
    is_structural=True,
)
TARGET_ARCHITECTURE = Knob(
    "target_architecture",
    "Build for every RTX architecture, or for this GPU's alone",
    ("portable", "current"),
    default="portable",
    leads=("current",),
    is_bundled=True,
)
SPECIALIZATION = Knob(
    "specialization",
    "When kernels are compiled for the shapes that arrive",
    ("lazy", "eager", "none"),
    default="lazy",
    leads=("eager",),
    stage="load",
)
ATTENTION_QDQ = Knob(
    QUANTIZE_ATTENTION,
    "Q/DQ on both operands of attention's two products, for a fused 8-bit kernel",
    (False,),
    default=False,
    # Where it was measured, it ran at under half of FP16's speed.
    on_request=(True,),
    needs_quantization=True,
)
LAYER_FORMS = Knob(
    FORMS,
    "Time other ways to write each slow layer, and build the fastest",
    (True, False),
    default=True,
    stage="search",
)
GRAPH = Knob(
    CUDA_GRAPH,
    "Launch the whole engine as one CUDA graph",
    (True, False),
    default=False,
    expert=True,
    stage="launch",
)

SOURCES_LEFT_OUT: dict[str, tuple[str, ...]] = {
    "default": (),
    "no-edge-mask": ("EDGE_MASK_CONVOLUTIONS",),
    "no-jit": ("JIT_CONVOLUTIONS",),
    "no-libraries": LIBRARY_SOURCES,
}
OWN_PROFILES = Knob(
    BUCKET_PROFILES,
    "Build the leader again with an optimization profile for each of its busiest buckets",
    (True, False),
    default=True,
    stage="search",
)
