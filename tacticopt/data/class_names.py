"""Finding a misspelt class name. Names are numbered in sorted order, so one shifts the others."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import median

from tacticopt.core.errors import InputError
from tacticopt.core.text import counted

_CURE = (
    "Spell each class one way, since an extra one shifts the numbers of the others. If they are "
    "two classes, give --labels with class ids."
)
# Each slip makes a name at least so many times rarer than its class, and than the usual class.
_RARER = 3
# Shorter words are often one letter apart, like cat and car.
_SHORTEST_DISTINCT = 4
_SHORTEST_WITH_TWO_SLIPS = 7
_NONE = ("", 0, 0)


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
    for rare, common, slips in _near_pairs(names):
        usual = median(count for name, count in counts.items() if name != rare)
        is_swap = sorted(rare) == sorted(common)
        is_distinct = is_swap or len(common) >= _SHORTEST_DISTINCT
        if is_distinct and min(usual, counts[common]) >= _RARER**slips * counts[rare]:
            raise InputError(f"{both(rare, common)}, and the first looks misspelt.", _CURE)
        is_rare = max(usual, counts[common]) >= 2 * counts[rare]
        if is_rare or (slips == 1 and (is_swap or len(rare) != len(common))):
            notices.append(f"{both(rare, common)}. If one is misspelt, mend it: both count.")
    return notices[:3]


def _plain(name: str) -> str:
    """Single letters keep their case, as in a data set of handwriting."""
    text = unicodedata.normalize("NFKC", name).strip()
    return text if len(text) == 1 else re.sub(r"[\s_\0\u200b]|(?<=\D)-(?=\D)", "", text.casefold())


def _near_pairs(names: Mapping[str, str]) -> Iterator[tuple[str, str, int]]:
    """A name, a more common one, and the slips between them. `names` has the most common first."""
    from rapidfuzz.distance import OSA
    from rapidfuzz.process import extractOne

    # Names that differ in a number or in a lone letter, like `grade_a`, are counted off on purpose.
    series: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for plain, name in names.items():
        earlier = series[tuple(re.findall(r"\d+|(?<![^\W_])[^\W_](?![^\W_])", name))]
        most = 1 if len(plain) < _SHORTEST_WITH_TWO_SLIPS else 2
        other, slips, _ = (
            extractOne(plain, earlier, scorer=OSA.distance, score_cutoff=most) or _NONE
        )
        # Two letters in front make an opposite, like unripe.
        is_opposite = slips == 2 and (plain.endswith(other) or other.endswith(plain))
        if len(other) > 2 and not is_opposite:
            yield name, names[other], slips
        earlier.append(plain)
