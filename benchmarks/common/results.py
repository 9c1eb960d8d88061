"""What the zoo keeps of each model, and the table of all."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean

from benchmarks.zoo.model import GROUPS
from tacticopt.core.files import write_atomically
from tacticopt.core.records.record import DEFAULT, EXPERT
from tacticopt.core.records.timing import Estimate
from tacticopt.core.serial import from_json, to_json
from tacticopt.report.summary import format_ratio

RESULT_FILE = "result.json"
WINNER = "winner"
TORCH = "torch.compile"
RIVALS = (DEFAULT, EXPERT, TORCH)

_COSTS = ("Builds", "Search, s", "Forms, s")
_COLUMNS = ("Model", "ms", *(f"Over {each}" for each in RIVALS), *_COSTS, "Engine")
_LEGEND = (
    "\\* The expert fails the gate. † From the search's own last race. "
    "Builds are until the winner, and in all."
)


@dataclass(frozen=True)
class Result:
    name: str
    group: str | None
    failure: str = ""
    target: str = ""
    latencies_ms: dict[str, Estimate] = field(default_factory=dict)
    # The winner's speed-up over each rival.
    ratios: dict[str, Estimate] = field(default_factory=dict)
    # Until then, the figures are those of the search's confirmation.
    is_raced: bool = False
    is_expert_accurate: bool = True
    accuracy: str = ""
    # The accuracy of torch.compile, or why it has none.
    torch_note: str = ""
    builds_until_winner: int = 0
    builds: int = 0
    precision: str = ""
    recipe: tuple[str, ...] = ()
    cause: str = ""
    search_s: float = 0.0
    # Of which on finding slow layers, and on building and timing their forms.
    forms_s: float = 0.0

    @classmethod
    def read(cls, folder: Path) -> "Result":
        return from_json(cls, json.loads((folder / RESULT_FILE).read_bytes()))

    def write(self, folder: Path) -> None:
        write_atomically(folder / RESULT_FILE, json.dumps(to_json(self), indent=1).encode())


def table(results: Sequence[Result]) -> str:
    """Markdown. No mean mixes groups, so that the models set aside have their own."""
    rows = [_COLUMNS, ["---"] * len(_COLUMNS)]
    for group in (*GROUPS, None):
        members = [each for each in results if each.group == group]
        rows += map(_row, members)
        if members and group:
            rows += _summaries(group, members)
    targets = sorted({each.target for each in results if each.target})
    notes = [f"- {r.name}: {note}" for r in results for note in (r.failure, r.cause) if note]
    lines = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([*lines, "", *(f"On {each}." for each in targets), _LEGEND, "", *notes])


def _row(result: Result) -> list[str]:
    if WINNER not in result.latencies_ms:
        return _padded(result.name, "failed")
    ratios = {rival: format_ratio(ratio) for rival, ratio in result.ratios.items()}
    if EXPERT in ratios and not result.is_expert_accurate:
        ratios[EXPERT] += "\\*"
    return [
        result.name,
        f"{result.latencies_ms[WINNER].value:.4g}{'' if result.is_raced else '†'}",
        *(ratios.get(rival, "") for rival in RIVALS),
        f"{result.builds_until_winner} of {result.builds}",
        f"{result.search_s:.0f}",
        f"{result.forms_s:.0f}",
        ", ".join([result.precision, *result.recipe]),
    ]


def _summaries(group: str, members: Sequence[Result]) -> Iterator[list[str]]:
    for label, summarize in (("geometric mean", geometric_mean), ("minimum", min)):
        cells = []
        for rival in RIVALS:
            values = [each.ratios[rival].value for each in members if rival in each.ratios]
            count = f" ({len(values)} of {len(members)})" if len(values) < len(members) else ""
            cells.append(f"{summarize(values):.3f}x{count}" if values else "")
        yield _padded(f"**{group}: {label}**", "", *cells)


def _padded(*cells: str) -> list[str]:
    return [*cells, *[""] * (len(_COLUMNS) - len(cells))]
