"""What `tacticopt.status` returns."""

from dataclasses import dataclass

from tacticopt.report.bundles import bundle_text
from tacticopt.store.bundles import Bundle


@dataclass(frozen=True)
class Status:
    bundle: Bundle
    # The calls that engines have answered, by role, and those that ran in PyTorch, by reason.
    engine_calls: dict[str, int]
    fallbacks: dict[str, int]

    def __repr__(self) -> str:
        lines = [f"Calls of engines: {sum(self.engine_calls.values())}"]
        lines += [f"Calls in PyTorch, as {why}: {count}" for why, count in self.fallbacks.items()]
        return "\n".join([bundle_text(self.bundle), *lines])
