"""A tokenizer may have tens of thousands of added tokens, so no step compares all pairs of them."""

from itertools import product

from pipeline.tokenizer.engines.giga_workarounds import _overlapping

WORDS = ["".join(letters) for length in (1, 2, 3, 4) for letters in product("aéb", repeat=length)]


def can_overlap(one, other):
    """Slide one string along the other, and look for a shift at which all the characters that meet are equal."""
    for shift in range(1 - len(other), len(one)):
        meeting = zip(one[max(shift, 0) :], other[max(-shift, 0) :], strict=False)
        if all(left == right for left, right in meeting):
            return True
    return False


def test_the_overlapping_tokens_are_those_that_trying_all_pairs_finds():
    for others in [[], *([word] for word in WORDS), ["aa", "bébé"]]:
        expected = {word for word in WORDS if any(can_overlap(word, other) for other in others)}
        assert _overlapping(WORDS, others) == expected, others
