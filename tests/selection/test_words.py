"""The compiled loops agree with slow recounts, and with the values that an independent implementation has given.

Compiled code checks no index. After changing a loop, run this file with NUMBA_BOUNDSCHECK=1.
"""

import json
import math
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.arrays import Ragged, is_among
from pipeline.selection.words import quality
from pipeline.selection.words.fold import fold
from pipeline.selection.words.run_sets import RunSet
from pipeline.selection.words.runs import Words
from pipeline.selection.words.sketches import RUN_WORDS, SIZE, sketch
from pipeline.selection.words.texts import Decoder, Texts

pytestmark = pytest.mark.long

# Texts with their measures and sketches, as a vectorized NumPy version computed them. Outputs store such values, so a
# change that alters one must raise the revision of its signer.
EXPECTED = json.loads(Path(__file__).with_name("expected_words.json").read_text())
PIECES = ["a", "b", "ab", "c", "7", " ", " ", " ", "\n", "\n\n", "\r\n", ".", "-", "'", "#", "é", "ﷺ", "\u0301", "…"]
documents = st.lists(st.lists(st.sampled_from(PIECES), max_size=60).map("".join), max_size=4)


def measures_of(texts):
    """The measures of each text, with None for NaN."""
    columns = quality.measure(Texts.of_strings(texts))
    return [
        {name: None if math.isnan(values[row]) else values[row] for name, values in columns.items()}
        for row in range(len(texts))
    ]


def strings_of(texts):
    return ["".join(map(chr, texts.characters[row])) for row in range(len(texts))]


def rows_of(ragged):
    return [ragged[row].tolist() for row in range(len(ragged))]


def test_measures_are_the_stored_ones():
    expected = [dict(zip(EXPECTED["names"], values, strict=True)) for values in EXPECTED["measures"]]
    assert measures_of(EXPECTED["texts"]) == expected


@pytest.mark.parametrize("kind", ["words", "marked"])
def test_sketches_are_the_stored_ones(kind):
    words = Words.of(Texts.of_strings(EXPECTED["texts"]), marks=kind == "marked")
    assert [[len(row), sum(row)] for row in rows_of(sketch(words.hashes))] == EXPECTED[kind]


@given(documents)
def test_a_document_is_measured_alike_whatever_its_neighbours(texts):
    assert measures_of(texts) == [measures_of([text])[0] for text in texts]


def repeats_among(items):
    return [item for index, item in enumerate(items) if item in items[:index]]


@given(documents)
def test_repeated_lines_and_paragraphs_agree_with_a_recount(texts):
    for text, found in zip(texts, measures_of(texts), strict=True):
        text = text.replace("\r\n", "\n")
        lines = re.split(r"\n+", text)
        paragraphs = re.split(r"\n{2,}", text.strip())
        for name, items in (("line", lines), ("paragraph", paragraphs)):
            repeats = [item for item in repeats_among(items) if item]
            assert found[f"repeated_{name}s"] == len(repeats) / len(items)
            assert found[f"repeated_{name}_chars"] == sum(map(len, repeats)) / max(1, len(text))


@given(st.lists(st.sampled_from(["a", "bb", "ccc"]), max_size=80))
def test_repeated_runs_agree_with_a_recount(words):
    text = " ".join(words)
    (found,) = measures_of([text])
    for size in range(2, 11):
        runs = [" ".join(words[start : start + size]) for start in range(len(words) - size + 1)]
        if size <= 4:
            characters = sum(len(run) * count for run, count in Counter(runs).most_common(1))
            assert found[f"top_{size}gram"] == characters / max(1, len(text))
            continue
        characters = start = 0
        while start < len(runs):
            is_repeat = runs[start] in runs[:start]
            characters += len(runs[start].replace(" ", "")) if is_repeat else 0
            start += size if is_repeat else 1
        assert found[f"repeated_{size}grams"] == characters / max(1, len(text))


def test_only_the_start_of_a_long_document_is_measured(monkeypatch):
    monkeypatch.setattr(quality, "MAX_CHARACTERS", 8)
    long, short = measures_of(["ab cd ef########", "# a"])
    assert (long["words"], long["hashes"]) == (6, 0)
    assert (short["words"], short["hashes"]) == (1, 0.5)


@given(documents, st.booleans())
def test_equal_words_and_no_others_have_equal_hashes(texts, marks):
    texts = Texts.of_strings([*texts, "a" * 8 + "b" * 8 + "c" * 8, "a" * 8 + "c" * 8 + "b" * 8, "a" * 8, "a" * 9])
    expected = [bytes(row).split() for row in rows_of(fold(texts, marks=marks))]
    words = Words.of(texts, marks=marks)
    assert words.hashes.lengths.tolist() == list(map(len, expected))
    assert words.sizes.tolist() == [sum(map(len, row)) for row in expected]
    pairs = set(zip((word for row in expected for word in row), words.hashes.values.tolist(), strict=True))
    assert len(pairs) == len({word for word, _ in pairs}) == len({hash for _, hash in pairs})


def test_folding():
    texts = Texts.of_strings(["Café-Crème, No. 2", "\u0301ﬁ\u00adX中文"])
    assert [bytes(row).decode().split() for row in rows_of(fold(texts, marks=False))] == [
        ["cafe", "creme", "no", "2"],
        ["fix", "中", "文"],
    ]
    assert bytes(fold(texts, marks=True)[0]).decode().split() == ["cafe", "-", "creme", ",", "no", ".", "2"]


@settings(max_examples=40)
@given(st.integers(0, 3000), st.sampled_from([1, 2, 3, 4, 1000]), st.integers(0, 100))
def test_a_sketch_has_the_lowest_distinct_hashes(size, vocabulary, seed):
    rng = random.Random(seed)
    words = Words.of(Texts.of_strings([" ".join(f"w{rng.randrange(vocabulary)}" for _ in range(size))]))
    run_size = min(size, RUN_WORDS)
    runs = set(words.runs_at(np.arange(size - run_size + 1 if size else 0), run_size).tolist())
    hashes = {run >> 32 for run in runs}
    if len(runs) == 1:
        hashes.add(runs.pop() % 2**32)
    assert sketch(words.hashes)[0].tolist() == sorted(hashes)[:SIZE]


@given(documents, documents, st.integers(1, 3))
def test_a_set_finds_exactly_its_runs(strings, texts, size):
    def runs_of(words):
        starts = words.starts_that_fit(np.arange(len(words.hashes.values)), size)
        return starts, words.runs_at(starts, size)

    members = np.unique(runs_of(Words.of(Texts.of_strings(strings)))[1])
    words = Words.of(Texts.of_strings(texts))
    starts, runs = runs_of(words)
    found_starts, found_members = RunSet(members).find_runs(words, size)
    assert found_starts.tolist() == starts[is_among(runs, members)].tolist()
    assert members[found_members].tolist() == runs[is_among(runs, members)].tolist()


@given(st.lists(st.text(), max_size=4))
def test_text_is_decoded_as_python_does(strings):
    texts = Texts.of_strings(strings)
    assert strings_of(texts) == strings
    assert set(map(ord, "".join(strings))) <= set(texts.alphabet.tolist())


@given(st.lists(st.binary(), max_size=4))
def test_any_bytes_can_be_measured_and_split(rows):
    texts = Texts.of_utf8(Ragged.from_bytes(rows))
    assert len(quality.measure(texts)["words"]) == len(Words.of(texts).sizes) == len(rows)


def test_tokens_are_joined_and_a_character_that_is_cut_stays_in_its_document():
    decoder = Decoder([b"a", b"", b"-" * 40, b"\xe4\xb8", b"\xad"])
    ids = Ragged.from_rows([np.array(row) for row in ([0, 1, 2, 3, 4], [], [0, 3], [4, 0])], np.uint16)
    assert strings_of(decoder.decode(ids)) == [f"a{'-' * 40}中", "", "a\ufffd", "\ufffda"]
    with pytest.raises(IndexError, match="not in the vocabulary"):
        decoder.decode(Ragged.from_rows([np.array([5])], np.uint32))


def test_the_spaces_that_a_tokenizer_adds_are_dropped():
    texts = Texts.of_strings([" a", "", "b ", "  c", " "])
    assert strings_of(texts.without_leading_spaces(1)) == ["a", "", "b ", " c", ""]
