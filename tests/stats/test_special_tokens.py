"""Doubled framing, stray markers, and the excerpts that show them."""


def test_an_eos_that_the_text_brings_too_is_reported(mill):
    mill.write("a.jsonl", ["rendered</s>", "</s>not at the end", "plain"])
    stats = mill.run(encode__special_tokens="match", encode__eos=True).stats
    assert stats["doubled"] == {"bos": 0, "eos": 1}


def test_an_eos_that_framing_does_not_repeat_is_not_doubled(mill):
    mill.write("a.jsonl", ["rendered</s>", "plain"])
    assert mill.run(encode__special_tokens="match").stats["doubled"] == {"bos": 0, "eos": 0}


def test_a_closer_is_found_in_a_corpus_that_has_no_opener(mill):
    mill.write("a.jsonl", ["stray<|/user|>"])
    (pair,) = mill.run(encode__special_tokens="match").stats["markers"]
    assert pair["unbalanced_documents"] == 1
