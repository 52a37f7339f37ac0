"""Deliveries for a corpus that is refreshed every night."""

import random

import pytest

from pipeline.errors import GateError
from tests.support import texts

WORDS = texts.prose()


def pages(seed, count=30):
    """Passages of English, of 40 to 80 words."""
    rng = random.Random(seed)
    starts = rng.sample(range(len(WORDS) - 80), count)
    return [" ".join(WORDS[start : start + rng.randint(40, 80)]) for start in starts]


def garbled(seed):
    return [f"{text} café".encode().decode("latin-1") for text in pages(seed)]


def good_nights(mill, *numbers):
    """Deliver `night-N.jsonl` and refresh, for each number."""
    mill.keys["workers"] = 1
    for number in numbers:
        mill.write(f"night-{number}.jsonl", pages(number))
        mill.run()


def stopped(mill, **keys):
    with pytest.raises(GateError) as caught:
        mill.run(**keys)
    return caught.value
