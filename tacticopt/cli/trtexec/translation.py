"""A whole trtexec line as a `search` command, or as `bench` if it loads an engine."""

import shlex
from collections.abc import Mapping, Sequence

from tacticopt.cli.trtexec import builder, running
from tacticopt.cli.trtexec import builder as precisions
from tacticopt.cli.trtexec.answer import Answer, option
from tacticopt.cli.trtexec.flags import CARRIED, FLAGS, NOT_NEEDED, SEARCHED, UNSUPPORTED
from tacticopt.cli.trtexec.line import read_line
from tacticopt.cli.trtexec.running import translate_shapes
from tacticopt.core.errors import InputError
from tacticopt.export.plain import ENGINE_SUFFIXES

_SEARCH_RULES = (
    translate_shapes,
    precisions.translate_precision,
    precisions.translate_io_formats,
    precisions.translate_layer_precisions,
    builder.translate_knobs,
    builder.translate_features,
    builder.translate_routes,
    running.translate_running,
    running.translate_accuracy,
)
_PROFILING = ("dumpProfile", "exportProfile", "dumpLayerInfo", "exportLayerInfo")
# Where a model is in a format that TensorRT 8 still read.
_PLACEHOLDER = "MODEL.onnx"


def translate(words: Sequence[str], own_options: Mapping[str, bool]) -> Answer:
    line = read_line(words, own_options)
    file = line.value("loadEngine") or line.value("onnx")
    if not file and not line.has("deploy", "uff"):
        raise InputError(
            "The trtexec line names no model.",
            "Give the whole line, like: tacticopt from-trtexec -- trtexec --onnx=model.onnx --fp16",
        )
    file = f"./{file}" if file.startswith("-") else file or _PLACEHOLDER
    answer = Answer(line, ["bench" if line.has("loadEngine") else "search", file])
    # A name says which entry is meant, should the model have several.
    names = [word.removeprefix("--name=") for word in line.own_words("--name")]
    entry = [(names or [file])[-1], *line.own_words("--store", "--backend")]
    if line.has("loadEngine"):
        _translate_engine(answer)
    else:
        answer.carry("onnx", note="The model")
        for rule in _SEARCH_RULES:
            rule(answer)
        if engine := line.value("saveEngine"):
            # `export` takes any other name for a folder's.
            engine += "" if engine.lower().endswith(ENGINE_SUFFIXES) else ENGINE_SUFFIXES[0]
            answer.then.append(["tacticopt", "export", *entry, *option("--output", engine)])
    if line.has(*_PROFILING):
        answer.then.append(["tacticopt", "profile", *entry])
    return answer


def _translate_engine(answer: Answer) -> None:
    answer.carry("loadEngine", note="The engine")
    running.translate_running(answer)
    running.translate_bench(answer)
    for name, _ in answer.line.flags:
        if not answer.is_accounted(name) and FLAGS[name.lower()].status in (CARRIED, SEARCHED):
            answer.account(name, NOT_NEEDED, "The engine is built already")


def as_json(answer: Answer) -> dict[str, object]:
    return {
        "command": answer.command,
        "unsupported": answer.unsupported,
        "flags": [account._asdict() for account in answer.accounts],
        "then": answer.then,
        "notes": [note.strip() for note in answer.notes],
    }


def explanation(answer: Answer) -> list[str]:
    """The lines that follow the command. As comments, they can be pasted into a shell with it."""
    accounts, lines = answer.accounts, []
    width = max(len(account.flag) for account in accounts)
    for status in (CARRIED, SEARCHED, NOT_NEEDED, UNSUPPORTED):
        own = [f"  {a.flag:{width}}  {a.note}".rstrip() for a in accounts if a.status == status]
        lines += [f"{status.capitalize()}:", *own] if own else []
    lines += [note.strip() for note in answer.notes]
    lines += [f"Afterwards: {shlex.join(command)}" for command in answer.then]
    return [f"# {part}" for line in lines for part in line.splitlines()]
