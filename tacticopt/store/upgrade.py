"""Turning the JSON of earlier releases into today's. No other code knows what a release did.

Only the copy in memory changes. The request, the target and the settings stay as they are, since
keys and fingerprints are hashes of them.
"""

from typing import Any

from tacticopt.core.records.profiles import laid_out, profiles_of
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import Request
from tacticopt.core.serial import from_json, to_json

Json = dict[str, Any]

# The only rewrites of 0.1.0, each with the field that said whether the model has its pattern.
_FIRST_REWRITES = {
    "drop_aliases": "has_aliases",
    "fold_stem": "has_stem",
    "merge_projections": "has_projections",
}


def upgraded(kind: type, content: Json) -> Json:
    """A document as today's code would have written it. Today's own comes back equal."""
    if kind is not Record or content.get("build", {}).get("profiles"):
        return content
    model = content["model"]
    first = {knob: model.get(field, False) for knob, field in _FIRST_REWRITES.items()}
    rewrites = model.get("rewrites") or first
    return content | {"model": model | {"rewrites": rewrites}, "build": _build(content)}


def _build(record: Json) -> Json:
    """What 0.1.0 and 0.2.0 did with the winner's settings."""
    settings, target = record["outcome"]["settings"], record["target"]
    # Not told by the model's description, which a nightly job renews under an old engine.
    ignored_triton = record["environment"].get("tacticopt") == "0.1.0"
    lay_out = laid_out if ignored_triton else profiles_of
    build = {"profiles": to_json(lay_out(from_json(Request, record["request"]), settings))}
    if target["backend"] == "cpu":
        return build
    is_rtx, first = target["backend"] == "tensorrt-rtx", target["version"].partition(".")[0]
    major = int(first) if first.isdecimal() else 0
    # 0.1.0 had no such knob, and built FP8 weakly typed too.
    asked = "strongly_typed" in settings and (
        settings["strongly_typed"] or settings["precision"].startswith("fp8")
    )
    build["is_strongly_typed"] = is_rtx or major >= (10 if asked else 11)
    # 0.1.0 recorded no method, and wrote the plain form for every TensorRT.
    if record.get("calibration_method"):
        build["qdq_form"] = {"shares_pairs": is_rtx or major >= 10, "transposes_weights": is_rtx}
    return build
