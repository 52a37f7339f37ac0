"""The sample that vocabularies are learned and compared on."""

from collections import Counter

import pytest

from pipeline.config import CorpusConfig
from pipeline.errors import ConfigError, CorpusError
from pipeline.read import training_sample
from pipeline.read.fields import Fields, text_field
from pipeline.read.listing.files import list_corpus
from pipeline.read.training_sample import hold_sample, plan_sample
from pipeline.read.units import divide
from tests.support import formats


def sample(mill, megabytes, seed=0, **options):
    corpus = CorpusConfig(path=str(mill.corpus))
    units = divide(list_corpus(corpus).shards, corpus)
    planned = plan_sample(units, Fields((text_field(corpus),), corpus), megabytes=megabytes, seed=seed, **options)
    texts = [text for batch in planned.batches() for text in batch.texts[0].to_pylist()]
    assert planned.text_bytes == sum(len(text.encode()) for text in texts)
    return texts


def numbered(prefix, count):
    """Different texts, of ten bytes if the prefix is one letter."""
    return [f"{prefix}{number:09}" for number in range(count)]


def first_letters(texts):
    return Counter(text[0] for text in texts)


def test_a_corpus_that_fits_is_taken_as_it_is(mill):
    texts = [*numbered("a", 50), "twice", "twice"]
    mill.write("a.jsonl", texts)
    assert sample(mill, 1) == texts


@pytest.mark.parametrize("megabytes", [0.000001, 0.002, 0.05, 0.19, 1])
def test_one_reading_gives_the_same_sample_as_two(mill, megabytes):
    mill.write("0.jsonl", [""])
    for letter in "abcde":
        mill.write(f"{letter}.jsonl", [*numbered(letter, 200), "a copy", f"{letter} word\n" * 5200])
    corpus = CorpusConfig(path=str(mill.corpus))
    units = divide(list_corpus(corpus).shards, corpus)
    batches_read = []

    def count(batch):
        batches_read.append(len(batch))
        return batch

    held = hold_sample(units, Fields((text_field(corpus),), corpus), megabytes=megabytes, seed=0, prepare=count)
    texts = [text for batch in held.batches for text in batch.texts[0].to_pylist()]
    assert texts == sample(mill, megabytes)
    assert held.text_bytes == sum(map(len, texts))
    assert held.corpus_bytes == 5 * (2000 + 6 + 7 * 5200)
    assert sum(batches_read) == 5 * 202


def test_a_sorted_file_is_sampled_fairly_and_fills_the_sample(mill):
    mill.write("a.jsonl", numbered("a", 30_000) + numbered("b", 10_000))
    counts = first_letters(sample(mill, 0.04))
    assert 3900 <= counts.total() <= 4000
    assert counts["b"] == pytest.approx(1000, rel=0.1)


@pytest.mark.parametrize("remembered", [0, 200_000])
def test_copies_of_one_text_get_their_share(mill, monkeypatch, remembered):
    monkeypatch.setattr(training_sample, "_REMEMBERED_PASSAGES", remembered)
    for number in range(40):
        mill.write(f"{number}.jsonl", ["a" * 10] * 500 + ["b" * 10] * 5)
    assert first_letters(sample(mill, 0.1))["b"] == pytest.approx(100, rel=0.25)


def test_the_sample_depends_on_the_seed_and_not_on_the_files(new_mill):
    def drawn(files, seed):
        mill = new_mill()
        for number in range(files):
            mill.write(f"{number}.jsonl", (numbered("a", 500) * 2)[number::files])
        return sorted(sample(mill, 0.001, seed))

    assert drawn(1, 0) == drawn(7, 0)
    assert drawn(1, 0) != drawn(1, 1)


@pytest.mark.parametrize("unit", ["line\n", "word ", "字"])
def test_a_long_document_is_cut_into_passages_and_loses_nothing(mill, unit):
    texts = ["before", unit * 40_000, "after"]
    mill.write("a.jsonl", texts)
    passages = sample(mill, 1)
    assert "".join(passages) == "".join(texts)
    assert max(len(passage.encode()) for passage in passages) <= 32_000
    assert sample(mill, 1, whole_documents=True) == texts


def test_a_sample_smaller_than_any_passage_has_one(mill):
    mill.write("a.jsonl", ["a" * 5000, "b" * 5000])
    assert len(sample(mill, 0.001)) == 1


@pytest.mark.parametrize("by", ["folder", "meta.language"])
@pytest.mark.parametrize(("megabytes", "large", "small"), [(1, 10_000, 1000), (0.0055, 500, 50)])
def test_a_balanced_sample_goes_by_the_square_root(mill, by, megabytes, large, small):
    for letter, count in (("a", 10_000), ("b", 100)):
        records = [{"text": text, "meta": {"language": letter}} for text in numbered(letter, count)]
        mill.write(f"{letter}/part.jsonl", formats.lines(records))
    counts = first_letters(sample(mill, megabytes, balance_by=by))
    assert counts == {"a": pytest.approx(large, rel=0.03), "b": pytest.approx(small, rel=0.05)}


def test_a_tiny_group_is_repeated_at_most_32_times(mill):
    mill.write("a/part.jsonl", numbered("a", 10_000))
    mill.write("b/part.jsonl", numbered("b", 1))
    assert first_letters(sample(mill, 1, balance_by="folder")) == {"a": 10_000, "b": 32}


def test_a_field_that_cannot_balance_is_refused(mill):
    mill.write("a.jsonl", formats.lines({"text": text, "url": text} for text in numbered("a", 5001)))
    with pytest.raises(ConfigError, match="No record has the field language"):
        sample(mill, 1, balance_by="language")
    with pytest.raises(ConfigError, match="more than 5,000 groups"):
        sample(mill, 1, balance_by="url")


def test_of_a_huge_corpus_few_files_are_read_and_each_folder_keeps_its_share(mill, monkeypatch):
    monkeypatch.setattr(training_sample, "_MIN_BYTES_READ", 1)
    monkeypatch.setattr(training_sample, "_MIN_UNITS_READ", 8)
    for letter, files in (("a", 54), ("b", 6)):
        for number in range(files):
            mill.write(f"{letter}/{number:02}.jsonl", numbered(f"{letter}{number:02}", 1000))
    texts = sample(mill, 0.02)
    assert len({text[:3] for text in texts}) <= 12
    assert first_letters(texts)["b"] / len(texts) == pytest.approx(0.1, rel=0.25)


def test_a_corpus_without_text_names_its_first_bad_record(mill):
    mill.write("a.jsonl", '{"text": ""}\n{"text": 1, broken\n')
    with pytest.raises(CorpusError, match="no text to take a sample of. The first bad record is a.jsonl:2"):
        sample(mill, 1)
