"""With `select.keep_best`, the copy with the highest value stays."""

import random

import pytest

from pipeline import MixSource
from pipeline.errors import ConfigError
from pipeline.selection import documents
from tests.support import formats, needs, texts
from tests.support.mill import read_table
from tests.support.talks import talk

pytestmark = pytest.mark.long

WORDS = texts.prose()
BEST = {"select__dedup": "near", "select__keep_best": "score"}


def page(number):
    return f"{number}: " + " ".join(random.Random(number).choices(WORDS, k=150))


def tokenize(mill, *files):
    """Each file is a list of texts with their scores."""
    for number, file in enumerate(files):
        mill.write(f"{number}.jsonl", formats.lines({"text": text, "score": score} for text, score in file))
    mill.run(corpus__keep_fields=["score"])


def test_the_better_of_each_pair_stays_and_is_packed(mill, monkeypatch):
    monkeypatch.setattr(documents, "WINDOW", 2000)
    scores = (1.01, 4.99)
    tokenize(mill, *([(page(n) + " more" * side, scores[(n + side) % 2]) for n in range(20)] for side in (0, 1)))
    found = {(row["source"], row["row"], row["match"]) for row in mill.removed(**BEST)}
    assert found == {(f"{n % 2}.jsonl", n, f"{1 - n % 2}.jsonl:{n}") for n in range(20)}

    keys = {"pack__strategy": "none", "select__validation_fraction": 0.3}
    mill.pack(pack__dir=mill.folder / "first", select__dedup="near", **keys)
    mill.pack(pack__dir=mill.folder / "best", **BEST, **keys)
    rows = {
        split: read_table(mill.folder / split)["input_ids"].to_pylist()
        for split in ("best/train", "best/validation", "first/validation")
    }
    best_rows = [row["input_ids"] for row in mill.rows() if row["score"] == "4.99"]
    assert sorted(rows["best/train"] + rows["best/validation"]) == sorted(best_rows)
    decode = mill.decode
    held, held_without_key = ({decode(ids).split(":")[0] for ids in rows[f"{n}/validation"]} for n in ("best", "first"))
    assert held
    assert held == held_without_key


def test_each_copy_names_the_best_and_says_how_it_is_a_copy(mill):
    one, other = page(1), page(1) + " more"
    tokenize(mill, [(one, 1), (one, 2), (other, 3), (other, 9), (other, 9), (page(2), 1), (page(2), 2)])
    found = {row["row"]: (row["reason"], row["match_row"]) for row in mill.removed(**BEST)}
    assert found == {0: ("near", 3), 1: ("exact", 3), 2: ("exact", 3), 4: ("exact", 3), 5: ("exact", 6)}
    exact = mill.removed(**BEST | {"select__dedup": "exact"})
    assert {row["row"]: row["match_row"] for row in exact} == {0: 1, 2: 3, 4: 3, 5: 6}
    longest = mill.removed(**BEST | {"select__keep_best": "length"})
    assert {row["match_row"] for row in longest} == {2, 5}


def test_values_are_compared_as_what_they_are(mill):
    lower_and_higher = [
        *((9, 10), (-2, -1), ("9.5", "1e1"), (2**60, 2**60 + 1), (False, True), (None, -5), ("NaN", 0), ("", "a")),
        ("2023-12-31", "2024-01-01"),
        ("5 Mar 2024", "1 Apr 2024"),
        ("12/31/2023", "01/02/2024"),
        ("2024-03-05T10:00:00+02:00", "2024-03-05T09:00:00Z"),
        ("2023", "2024-03-05"),
        ("2023-06", "2023-14"),
        ("CC-MAIN-2023-50", "CC-MAIN-2024-10"),
    ]
    lower, higher = ([(page(n), pair[side]) for n, pair in enumerate(lower_and_higher)] for side in (0, 1))
    tokenize(mill, lower, higher, lower)
    removed = mill.removed(**BEST)
    assert len(removed) == 2 * len(lower_and_higher)
    assert {row["match_source"] for row in removed} == {"1.jsonl"}


@pytest.mark.parametrize("values", [(3, "n/a"), ("03/05/2024", "04/02/2024"), ('["a"]', '["b"]')])
def test_values_that_cannot_be_compared_are_quoted(mill, values):
    tokenize(mill, [(page(1), value) for value in values])
    with pytest.raises(ConfigError, match="select.keep_best=score cannot compare") as refusal:
        mill.select(**BEST)
    assert all(repr(str(value)) in refusal.value.message for value in values)


def test_the_best_may_be_in_a_later_source_and_one_source_may_lack_the_field(mill):
    tokenize(mill, [(page(1), 1)])
    mill.run(output__dir=mill.folder / "plain")
    sources = {"plain": MixSource(dir=mill.folder / "plain"), "scored": MixSource(dir=mill.out)}
    assert [(row["name"], row["match_name"]) for row in mill.removed(**BEST, mix__sources=sources)] == [
        ("plain", "scored")
    ]
    with pytest.raises(ConfigError, match="select.keep_best=score, and score names no column"):
        mill.select(**BEST, output__dir=mill.folder / "plain")


def test_a_field_that_no_document_has_is_refused(mill):
    tokenize(mill, [(page(1), None), (page(1), None)])
    with pytest.raises(ConfigError, match="select.keep_best=score, and no document of .* has that field"):
        mill.select(**BEST)


def test_all_rows_of_the_best_conversation_stay(new_mill):
    mill = new_mill(needs.tokenizer("qwen2"))
    mill.keys |= {"corpus__messages_field": "messages", "chat__template": needs.shared("chat-templates/qwen3.jinja")}
    messages = talk("Q", "<think>a</think>A", "More", "<think>b</think>B")
    mill.write("a.jsonl", formats.lines({"messages": messages, "score": score} for score in (1, 3, 2)))
    mill.run(encode__eos_token="<|im_end|>", corpus__keep_fields=["score"])
    assert [(row["row"], row["match_row"]) for row in mill.removed(**BEST)] == [(0, 1), (0, 1), (2, 1), (2, 1)]
