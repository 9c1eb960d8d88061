"""What the commands do for a bundle, where they take one in an entry's place."""

from collections.abc import Sequence
from typing import Any

from tacticopt.backends.choice import BackendChoice, choose_backend
from tacticopt.cli.output import print_json
from tacticopt.core.errors import NoMatchingEntryError
from tacticopt.core.records.request import Target
from tacticopt.core.serial import to_json
from tacticopt.report.bundles import bundle_text
from tacticopt.report.console import make_console, print_line
from tacticopt.store.archive_file import NamedBundle
from tacticopt.store.bundles import Bundle, Bundles


def bundles_json(bundles: Bundles, found: Sequence[Bundle]) -> list[dict[str, Any]]:
    names = bundles.names_by_id()
    return [
        {"id": b.id, "names": names.get(b.id, []), "entries": bundles.folders(b), **to_json(b)}
        for b in found
    ]


def print_bundles(bundles: Bundles, found: Sequence[Bundle], as_json: bool) -> None:
    if as_json:
        print_json({"bundles": bundles_json(bundles, found)})
        return
    console = make_console()
    for line in (line for bundle in found for line in bundle_text(bundle).splitlines()):
        print_line(console, line)


def bundles_to_export(
    bundles: Bundles, references: Sequence[str], backend: str
) -> list[NamedBundle]:
    """A reference that is a name exports only that name, as for an entry."""
    known, found = bundles.names_by_id(), []
    for reference in references:
        for bundle in of_backend(bundles.referred_to(reference), backend):
            own = known.get(bundle.id, [])
            found.append(NamedBundle(bundle, (reference,) if reference in own else tuple(own)))
    return found


def of_backend(found: Sequence[Bundle], backend: str) -> list[Bundle]:
    if fitting := [each for each in found if backend in ("auto", each.target.backend)]:
        return fitting
    raise NoMatchingEntryError(f"No bundle there was tuned with {backend}.", "Leave out --backend.")


def targets_to_roll_back(
    name: str, targets: list[Target], everywhere: bool, choice: BackendChoice
) -> list[Target]:
    if len(targets) == 1 or everywhere:
        return targets
    here = BackendChoice(choose_backend(choice.name), choice.device, choice.cuda).runtime().target
    if here not in targets:
        raise NoMatchingEntryError(f"{name!r} has no engine for {here}.", "Add --all.")
    return [here]
