"""Storing a champion that stays under its challenger's key, where the next night looks for it."""

from dataclasses import replace

from tacticopt.measure.disturbance import caveats
from tacticopt.nightly.rejudging import Judged
from tacticopt.store.entry import CHECK_FILES, Entry
from tacticopt.store.plans import intact_plan
from tacticopt.store.slot import Slot


def refiled(champion: Entry, challenger: Entry, judged: Judged) -> Entry:
    """The challenger gives the request and the search's effort. All evidence is the champion's."""
    old, new = champion.record, challenger.record
    origin = (
        f"This engine, with its trials and timings, is from a search of {old.created[:10]}. "
        "Its accuracy was judged again for these options."
    )
    record = replace(
        old,
        created=new.created,
        model=new.model,
        model_path=new.model_path,
        request=new.request,
        plugins=new.plugins,
        effort=new.effort,
        dimensions=new.dimensions,
        trials=tuple(
            replace(trial, accuracy=judged.accuracy) if trial == old.winner else trial
            for trial in old.trials
        ),
        accuracy=judged.accuracy,
        evidence=judged.evidence,
        task=judged.final.task,
        notices=(*judged.final.notices, *caveats(old.outcome.confirmation), origin),
    )
    files = [champion.folder / name for name in old.files if name not in CHECK_FILES]
    # The same engine at the same shapes serves as it did.
    shapes = {(repr(each.request.shapes), repr(each.request.served)) for each in (old, new)}
    is_alike = len(shapes) == 1 and old.request.max_memory == new.request.max_memory
    plan = intact_plan(champion.folder) if is_alike else None
    return Slot(challenger.folder.parent).add(record, [*files, *judged.files], plan)
