"""Kill each writer of the store at chosen moments, or fill its disk, and count what is lost.

    python -m benchmarks kills --kills 200
    python -m benchmarks kills --kills 45 --full-disk FOLDER

FOLDER is on a disk of a few MiB that may be filled, such as a tmpfs. It needs Linux and no GPU.
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
from itertools import islice, zip_longest
from pathlib import Path

_LARGEST_DISK = 256 << 20


def most_telling_first(moments: list[str]) -> list[int]:
    """The moments just before and after each rename, and then the others in a seeded order."""
    chance = random.Random(0)
    renames = [n for n, label in enumerate(moments) if label.startswith("os.rename")]
    near = {n + step for n in renames for step in (0, 1)}
    return sorted(range(len(moments)), key=lambda n: (n not in near, chance.random()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--full-disk", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    disk = options.full_disk and options.full_disk.absolute()
    if disk and shutil.disk_usage(disk).total > _LARGEST_DISK:
        parser.error(f"{disk} would be filled. Give a small disk of its own, such as a tmpfs.")
    from tests.faults import writers

    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TACTICOPT_LOCK_DIR"] = str(Path(scratch, "locks"))
        first = writers.first_night(Path(scratch, "first"))
        scenes = {n: writers.rehearse(n, first, Path(scratch, n)) for n in writers.WRITERS}
        queues = ([(n, m) for m in most_telling_first(own)] for n, (_, own) in scenes.items())
        turns = (each for turn in zip_longest(*queues) for each in turn if each)
        counts = {name: [0, 0, 0] for name in scenes}
        for name, moment in islice(turns, options.kills):
            (before, moments), site = scenes[name], Path(scratch, "site")
            shutil.rmtree(site, ignore_errors=True)
            if disk:
                writers.on_disk_of_its_own(before, site, disk)
            else:
                shutil.copytree(before, site)
            counts[name][0] += 1
            try:
                counts[name][1] += writers.stop_and_check(name, site, moment, bool(disk))
            except Exception:
                counts[name][2] += 1
                print(f"{name}, before {moments[moment]}:", traceback.format_exc(), file=sys.stderr)
    print("| Writer | Moments | Stopped | Drafts pruned | Losses |\n|---|---|---|---|---|")
    for name, own in counts.items():
        print(f"| {name} | {len(scenes[name][1])} | {' | '.join(map(str, own))} |")
    stops, drafts, losses = map(sum, zip(*counts.values(), strict=True))
    print(f"{stops} stops, {drafts} drafts, {losses} losses, in {time.monotonic() - started:.0f} s")
    return int(losses > 0)
