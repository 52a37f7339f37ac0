"""A batch's documents lie end to end in memory, and nothing that is counted may span two of them."""

from tests.support import tiny


def special_token(stats, string):
    return next(token for token in stats["special_tokens"] if token["token"] == string)


def with_special_token(mill, string):
    files = tiny.files()
    tokens = files["tokenizer.json"]["added_tokens"]
    tokens.append(tiny.added(tokens[-1]["id"] + 1, string))
    mill.keys["tokenizer__path"] = tiny.save(mill.folder / "tokenizer", files)


def test_a_special_tokens_string_does_not_span_two_documents(mill):
    mill.write("a.jsonl", ["ends with <pa", "d> starts", "ends with <pad>", "x"])
    stats = mill.run().stats
    pad = special_token(stats, "<pad>")
    assert pad["literals"] == 1
    assert [place["row"] for place in pad["places"]] == [2]
    assert stats["sources"]["listed"][0]["special_literals"] == 1


def test_a_match_across_two_documents_hides_no_real_one(mill):
    with_special_token(mill, "@@")
    mill.write("a.jsonl", ["one @", "@@ two"])
    assert [place["row"] for place in special_token(mill.run().stats, "@@")["places"]] == [1]


def test_a_string_that_overlaps_itself_is_counted_as_a_tokenizer_finds_it(mill):
    with_special_token(mill, "@@")
    mill.write("a.jsonl", ["a @@@ b", "c @@@@ d"])
    token = special_token(mill.run(encode__special_tokens="match").stats, "@@")
    assert token["literals"] == 3
    assert token["from_text"] == 3


def test_a_run_of_whitespace_does_not_span_two_documents(mill):
    # Without BOS and EOS, one document's last token is right before the next one's first.
    mill.write("a.jsonl", ["a\t", "\tb\t\t", "\t\t\tc"])
    split_runs = mill.run(encode__bos=False, encode__eos=False).stats["whitespace"]["split_runs"]
    assert split_runs["runs"] == 2
    assert split_runs["tokens"] == 5


def test_markers_balance_within_each_document(mill):
    mill.write("a.jsonl", ["<|user|>stays open", "<|/user|>closes too early<|user|>", "<|user|>balanced<|/user|>"])
    (pair,) = mill.run(encode__special_tokens="match").stats["markers"]
    assert [place["row"] for place in pair["places"]] == [0, 1]
