"""A bundle in words, and with the calls that it has had."""

from dataclasses import dataclass

from tacticopt.core.text import counted, format_ms
from tacticopt.store.bundles import Bundle, Left, Part


@dataclass(frozen=True)
class Status:
    """What `tacticopt.status` returns."""

    bundle: Bundle
    # The calls that engines have answered, by role, and those that ran in PyTorch, by reason.
    engine_calls: dict[str, int]
    fallbacks: dict[str, int]

    def __repr__(self) -> str:
        lines = [f"Calls of engines: {sum(self.engine_calls.values())}"]
        lines += [f"Calls in PyTorch, as {why}: {count}" for why, count in self.fallbacks.items()]
        return "\n".join([bundle_text(self.bundle), *lines])


def bundle_text(bundle: Bundle) -> str:
    lines = [f"{bundle.model} on {bundle.target}: {counted(len(bundle.parts), 'engine')}"]
    for part in bundle.parts:
        lines += [f"  {_part_text(part)}", f"    {part.folder}"]
    lines += [f"  {left_text(each)}" for each in bundle.left]
    lines += [f"  Against PyTorch: {each}." for each in (bundle.accuracy, bundle.tokens) if each]
    return "\n".join(lines)


def left_text(left: Left) -> str:
    where = f" ({left.line})" if left.line else ""
    return f"{left.role} stays in PyTorch{where}: {left.reason}."


def _part_text(part: Part) -> str:
    sizes = ", ".join(f"{span.name} {span.low} to {span.high}" for span in part.spans)
    times = f"{format_ms(part.engine_ms)} ms a call, and {format_ms(part.eager_ms)} ms in PyTorch"
    return f"{part.role}: {times}; {sizes or 'one shape'}"
