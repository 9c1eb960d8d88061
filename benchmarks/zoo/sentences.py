"""English prose, from the language reference that comes with Python.

The text is the Python Software Foundation's. It differs a little between versions of Python.
"""

import random
from pydoc_data.topics import topics


def paragraphs(count: int, min_words: int = 8) -> list[str]:
    """A seeded choice of paragraphs, whose lengths vary as they do in the text."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    prose = {" ".join(block.split()) for block in blocks if _is_prose(block)}
    long_enough = sorted(text for text in prose if len(text.split()) >= min_words)
    return random.Random(0).sample(long_enough, count)


def _is_prose(block: str) -> bool:
    # Code and grammar are indented, and headings and tables end without a full stop.
    return block[:1].isupper() and block.rstrip().endswith(".")
