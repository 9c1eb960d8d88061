"""Parsing `--gate`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.records.request import SELECTIVE_GATES, TASK_GATES
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.core.serial import digest
from tacticopt.core.user_code import Function, import_function, name_of

GatesOption = Function | Iterable[str | Function] | Mapping[str, str | Function]
_EVERY_OUTPUT = "*"


@dataclass(frozen=True)
class Gates:
    # The kind of gate by output. Outputs that are left out get the default gate.
    kinds: dict[str, str] = field(default_factory=dict)
    # The user's own functions, by kind.
    functions: dict[str, Function] = field(default_factory=dict)
    # The outputs that were named for a gate which `*` might have given them, with several others.
    named: tuple[str, ...] = ()

    def check_tolerance(self, tolerance: float) -> None:
        if tolerance >= 1 and (
            kind := next((k for k in self.kinds.values() if k in TASK_GATES), "")
        ):
            raise InputError(
                f"A tolerance of {tolerance:g} would let any engine pass {kind}, which is a share.",
                f"For {tolerance:g} in a hundred, write {tolerance:g}%.",
            )

    def sha256(self) -> str | None:
        if not (self.functions or self.named):
            return None
        from tacticopt.core.user_code import code_sha256

        hashes = {kind: code_sha256(function, kind) for kind, function in self.functions.items()}
        return digest([hashes, self.named] if self.named else hashes)


def parse_gates(option: GatesOption, outputs: Sequence[TensorSpec], folder: Path = Path()) -> Gates:
    """Parse `OUTPUT=KIND` items. A bare kind, or the output `*`, means every output."""
    names = [spec.name for spec in outputs]
    kinds: dict[str, str] = {}
    functions: dict[str, Function] = {}
    items = gate_items(option)
    for name, given in sorted(items, key=lambda item: item[0] != _EVERY_OUTPUT):
        if name not in ("", _EVERY_OUTPUT, *names):
            raise InputError(f"The model has no output {name!r}.", suggest(str(name), names))
        if callable(given):
            kind = name_of(given)
            while functions.setdefault(kind, given) is not given:
                kind += "'"
        elif ":" in (kind := str(given).strip()):
            functions[kind] = import_function(kind, "The gate", folder)
        else:
            kind = _built_in(kind)
        kinds |= dict.fromkeys([name] if name in names else names, kind)
    counts, spelled = Counter(kinds.values()), dict(items)
    shared = [name for name, kind in kinds.items() if kind in SELECTIVE_GATES and counts[kind] > 1]
    named = tuple(name for name in shared if name in spelled and len(kinds) == len(names))
    return Gates(kinds, {kind: each for kind, each in functions.items() if kind in counts}, named)


def gate_items(option: GatesOption) -> list[tuple[str, str | Function]]:
    if isinstance(option, Mapping):
        return list(option.items())
    given = option if isinstance(option, Iterable) and not isinstance(option, str) else [option]
    return [("", each) if callable(each) else str(each).rpartition("=")[::2] for each in given]


def _built_in(kind: str) -> str:
    # Imported late, since a cached search with no gate needs no metric.
    from tacticopt.accuracy.metrics.registry import METRICS

    if (spelled := kind.lower().replace("-", "")) not in METRICS:
        raise InputError(
            f"There is no gate {kind!r}.", suggest(kind, (*METRICS, "module:function"))
        )
    return spelled
