"""Finding a misspelt class name. Names are numbered in sorted order, so one shifts the others."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import median

from tacticopt.core.errors import InputError
from tacticopt.core.units import counted

_CURE = (
    "Spell each class one way, since an extra one shifts the numbers of the others. If they are "
    "two classes, give --labels with class ids."
)
# A slip is at least so many times rarer than its class, and than the usual class.
_RARER = 3
# Shorter words are often one letter apart, like cat and car.
_SHORTEST_DISTINCT = 4


def check_spelling(labels: Iterable[str], where: str) -> list[str]:
    """Refuse two spellings of one class. Returns a notice for a pair that may be two classes."""
    counts = Counter(labels)

    def both(rare: str, common: str) -> str:
        shown = (f"{name!r} ({counted(counts[name], 'sample')})" for name in (rare, common))
        return f"{where} has the classes {' and '.join(shown)}"

    names: dict[str, str] = {}
    for name, _ in counts.most_common():
        if (common := names.setdefault(_plain(name), name)) != name:
            raise InputError(f"{both(name, common)}, which differ in case or spacing alone.", _CURE)
    notices = []
    for rare, common in _one_slip_apart(names):
        times = counts[common] / counts[rare]
        is_swap = sorted(rare) == sorted(common)
        if times >= _RARER and (is_swap or len(common) >= _SHORTEST_DISTINCT):
            usual = median(count for name, count in counts.items() if name != rare)
            if usual >= _RARER * counts[rare]:
                raise InputError(f"{both(rare, common)}, and the first looks misspelt.", _CURE)
        if times >= 2 or is_swap or len(rare) != len(common):
            notices.append(f"{both(rare, common)}. If one is misspelt, mend it: both count.")
    return notices[:3]


def _plain(name: str) -> str:
    """Single letters keep their case, as in a data set of handwriting."""
    text = unicodedata.normalize("NFKC", name).strip()
    return text if len(text) == 1 else re.sub(r"[\s_\u200b]|(?<=\D)-(?=\D)", "", text.casefold())


def _one_slip_apart(names: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Pairs of the names, each under its plain form and the most common first. Rarer ones lead."""
    from rapidfuzz.distance import OSA
    from rapidfuzz.process import extractOne

    # Names that differ in a number or in a lone letter, like `grade_a`, are counted off on purpose.
    series: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for plain, name in names.items():
        earlier = series[tuple(re.findall(r"\d+|(?<![^\W_])[^\W_](?![^\W_])", name))]
        nearest = extractOne(plain, earlier, scorer=OSA.distance, score_cutoff=1)
        if nearest and len(nearest[0]) > 2:
            yield name, names[nearest[0]]
        earlier.append(plain)
