"""Terminal and JSON output of `tacticopt profile`, for one engine or two side by side."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console

from tacticopt.cli.views.findings import print_findings, show
from tacticopt.core.records.timing import Layer
from tacticopt.core.serial import to_json
from tacticopt.core.text import counted, format_ms
from tacticopt.diagnose.extract import Excerpt
from tacticopt.diagnose.profile import Profile, compare
from tacticopt.report.console import print_line, print_row, print_table, short_path, text

_LONGEST_CELL = 44


def profiles_json(profiles: Sequence[Profile], excerpt: Excerpt | None) -> dict[str, Any]:
    engines = [
        {
            **to_json(profile),
            "total_ms": profile.total_ms,
            "layers": [
                {
                    **to_json(each),
                    "share": profile.share(each),
                    "share_of_limit": each.share_of_limit,
                }
                for each in profile.layers
            ],
        }
        for profile in profiles
    ]
    comparison = [
        {
            "nodes": pair.nodes,
            "a_ms": pair.a_ms,
            "b_ms": pair.b_ms,
            "a_layers": [layer.name for layer in pair.a],
            "b_layers": [layer.name for layer in pair.b],
            "changes": pair.changes,
        }
        for pair in (compare(*profiles) if len(profiles) == 2 else ())
    ]
    return {"engines": engines, "comparison": comparison or None, "excerpt": excerpt}


def print_profiles(
    console: Console, profiles: Sequence[Profile], top: int, excerpt: Excerpt | None
) -> None:
    letters = "AB" if len(profiles) == 2 else [""]
    for letter, profile in zip(letters, profiles, strict=True):
        print_line(
            console,
            text(f"{letter}: " * bool(letter) + profile.label, "bold"),
            f"  {format_ms(profile.latency_ms)} ms; its {counted(len(profile.layers), 'layer')} "
            f"sum to {format_ms(profile.total_ms)} ms under the profiler",
        )
        print_row(console, "Timed at", profile.timed_at, wrap=False)
    console.print()
    if len(profiles) == 2:
        _print_comparison(console, profiles, top)
    else:
        _print_layers(console, profiles[0], top)
    for letter, profile in zip(letters, profiles, strict=True):
        print_findings(console, profile.findings, letter)
    if excerpt:
        console.print()
        print_row(console, "Extracted", ", ".join(excerpt.nodes))
        print_row(console, "", short_path(excerpt.folder.absolute()), "bold", wrap=False)


def _print_layers(console: Console, profile: Profile, top: int) -> None:
    ranked = sorted(profile.layers, key=lambda layer: -layer.ms)
    rows = [
        (
            f"{layer.ms:.4f}",
            f"{profile.share(layer):.1%}",
            "" if layer.share_of_limit is None else f"{layer.share_of_limit:.0%}",
            layer.form or "",
            show(layer.precision),
            _clip(", ".join(layer.nodes) or f"({layer.name})"),
            _clip(show(layer.tactic)),
        )
        for layer in ranked[:top]
    ]
    if rest := ranked[top:]:
        share = sum(map(profile.share, rest))
        others = f"{len(rest)} more; see --top or --json"
        rows.append(
            (f"{sum(layer.ms for layer in rest):.4f}", f"{share:.1%}", "", "", "", others, "")
        )
    titles = ">ms", ">Share", ">Of limit", "Form", "Precision", "ONNX nodes (or layer)", "Tactic"
    # On a processor there are no limits or forms.
    shown = [at for at in range(len(titles)) if any(row[at] for row in rows)]
    print_table(console, [titles[at] for at in shown], [[row[at] for at in shown] for row in rows])


def _print_comparison(console: Console, profiles: Sequence[Profile], top: int) -> None:
    pairs = compare(*profiles)
    rows = [
        (
            f"{pair.a_ms:.4f}",
            f"{pair.b_ms:.4f}",
            f"{pair.b_ms - pair.a_ms:+.4f}",
            " / ".join(dict.fromkeys((_precisions(pair.a), _precisions(pair.b)))),
            _clip(", ".join(pair.nodes)),
            ", ".join(pair.changes),
        )
        for pair in pairs[:top]
    ]
    if len(pairs) > top:
        rows.append(("", "", "", "", f"{len(pairs) - top} more; see --top or --json", ""))
    print_table(console, (">A ms", ">B ms", ">B - A", "Precision", "ONNX nodes", "Changed"), rows)


def _precisions(layers: Sequence[Layer]) -> str:
    return "+".join(dict.fromkeys(layer.precision for layer in layers if layer.precision)) or "-"


def _clip(cell: str) -> str:
    return cell if len(cell) <= _LONGEST_CELL else f"{cell[: _LONGEST_CELL - 3]}..."
