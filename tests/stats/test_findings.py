"""What the statistics tell a person, and the gates that act on them."""

import pytest

from pipeline.errors import GateError
from tests.support import needs, texts

pytestmark = pytest.mark.long


def topics(stats):
    return {item["topic"]: item["message"] for item in stats["attention"]}


def test_unbalanced_markers_and_reserved_tokens_are_found(mill):
    opener, closer = "<|user|>", "<|/user|>"
    mill.write(
        "a.jsonl",
        [
            f"{opener}a{closer}",
            f"{opener}cut",
            f"{closer}backwards{opener}",
            f"{opener * 2}{closer * 2}",
            "<|unused0|>",
        ],
    )
    stats = mill.run(encode__special_tokens="match").stats
    (marker,) = stats["markers"]
    assert (marker["open"], marker["unbalanced_documents"]) == (opener, 2)
    assert [place["row"] for place in marker["places"]] == [1, 2]
    assert "<|unused0|> in 1 document" in topics(stats)["reserved-tokens"]
    assert "in 2 documents" in topics(stats)["markers"]


def test_a_bos_that_the_text_brings_too_is_reported(mill):
    mill.write("a.jsonl", ["<s>rendered", "plain"])
    stats = mill.run(encode__special_tokens="match", encode__bos=True).stats
    assert stats["doubled"] == {"bos": 1, "eos": 0}
    assert "BOS is doubled" in topics(stats)["framing"]


def test_savings_are_estimated(mill):
    mill.write("a.jsonl", [f"{letter}    x" for letter in "abcd"])
    estimates = mill.run().stats["estimates"]
    # Without the added token, the four spaces are `ĠĠ`, `Ġ` and `Ġ`.
    assert estimates["saved_by_added_whitespace"] == {"tokens": 8, "share": 8 / 20}
    assert (estimates["estimate"], estimates["whitespace_loss"]["sampled"]) == (True, 0)


def test_whitespace_loss_is_kept_apart_from_other_loss(mill):
    mill.write("a.jsonl", ["one two", "one\n\ttwo", "one  two", "One Two", "One\nTwo"])
    estimates = mill.run(tokenizer__path=needs.tokenizer("bert")).stats["estimates"]
    assert (estimates["whitespace_loss"]["sampled"], estimates["other_loss"]["sampled"]) == (3, 2)


def test_an_odd_source_is_marked_and_the_change_is_given(mill):
    for number in range(6):
        mill.write(f"prose-{number}.jsonl", ["in the other inner ether. " * 100])
    before = mill.run().stats
    assert (before["sources"]["outliers"], before["change"], before["attention"]) == (0, None, [])
    mill.write("table.jsonl", ["1\t2\n" * 2000])
    stats = mill.run().stats
    assert [(row["source"], bool(row["outlier"])) for row in stats["sources"]["listed"][:2]] == [
        ("table.jsonl", True),
        ("prose-0.jsonl", False),
    ]
    assert stats["change"]["tokens"]["before"] == before["tokens"]
    assert topics(stats).keys() == {"outliers"}


@pytest.mark.parametrize(
    ("gate", "ceiling", "text"),
    [
        ("max_special_literals", 0, "a </s> b"),
        ("max_whitespace_share", 0.5, "\t" * 9000),
        ("max_drift", 0.5, "\t" * 9000),
        ("max_unk_rate", 0.01, "🙂 " * 900),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_failed_gate_names_its_source_publishes_nothing_and_keeps_the_parts(mill, gate, ceiling, text):
    if gate == "max_unk_rate":
        mill.keys["tokenizer__path"] = needs.tokenizer("bert")
    gated = {f"gates__{gate}": ceiling}
    mill.write("good.jsonl", texts.real(4, 500))
    mill.run(**gated)
    mill.write("culprit.jsonl", [text])
    with pytest.raises(GateError, match=rf"gates.{gate}=.*Caused by: culprit.jsonl \([^)]*\)\.") as caught:
        mill.run(**gated)
    assert (caught.value.exit_code, mill.json("manifest")["snapshot"]) == (6, 1)
    result = mill.run()
    assert (result.snapshot, result.made) == (2, 0)


def test_the_excerpt_of_an_unbalanced_document_shows_the_marker_at_fault(mill):
    sound = "<|user|>" + "." * 50 + "<|/user|>" + "." * 50
    mill.write("a.jsonl", [sound, f"{sound}<|user|>open{'.' * 50}{sound}", f"{sound}stray<|/user|>{'.' * 50}{sound}"])
    (marker,) = mill.run(encode__special_tokens="match").stats["markers"]
    assert [place["excerpt"].strip(".") for place in marker["places"]] == ["<|user|>open", "stray<|/user|>"]
