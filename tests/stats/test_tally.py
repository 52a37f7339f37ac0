"""Counts stay exact, and examples stay few, when they are stored and added up."""

import msgspec
import pytest

from pipeline.read.batch import Reject
from pipeline.report.charts import charts_of
from pipeline.stats.counts import LONG_ROW, HashedLoss, Occurrences, SampleCounts
from pipeline.stats.examples import Excerpt, Loss
from pipeline.stats.model import Stats
from pipeline.stats.tally import MIN_SAMPLE, SAMPLE_THRESHOLD, Tally
from tests.support import talks


def added_up(*units):
    total = Tally(len(units[0].tokens))
    for unit in units:
        total.add(unit.freeze())
    return total


def test_a_histogram_keeps_counts_on_both_sides_of_one_byte():
    counts = [0, 254, 255, 256, 2**40]
    unit = Tally(len(counts))
    unit.tokens += counts
    assert added_up(unit, unit).tokens.tolist() == [2 * count for count in counts]


def test_only_the_first_three_excerpts_of_all_units_are_kept():
    units = [Tally(1), Tally(1)]
    for unit, source in zip(units, "ab", strict=True):
        unit.literals[0] = Occurrences(2, 2, [Excerpt(source, row, "<s>") for row in range(2)])
    occurrences = added_up(*units).literals[0]
    assert occurrences.documents == 4
    assert [(excerpt.source, excerpt.row) for excerpt in occurrences.places] == [("a", 0), ("a", 1), ("b", 0)]


def test_the_first_reject_of_every_source_is_kept():
    tally = Tally(1)
    tally.add_rejects(Reject(source, line, "bad") for source in "ab" for line in range(9))
    assert [reject.source for reject in tally.rejects] == ["a"] * 5 + ["b"]


def test_a_loss_that_only_a_small_unit_checked_is_no_example_of_a_large_sample():
    sampled = Loss("large", 0, False, "A", "a")
    large = Tally(1)
    large.sampled = SampleCounts(documents=MIN_SAMPLE)
    large.add_losses([HashedLoss(SAMPLE_THRESHOLD - 1, sampled)])
    small = Tally(1)
    small.add_losses([HashedLoss(SAMPLE_THRESHOLD, Loss("small", 0, False, "B", "b"))])
    assert added_up(large, small).sample_losses() == [sampled]


def test_lengths_are_exact_around_the_end_of_the_histogram(mill):
    lengths = [LONG_ROW - 1, LONG_ROW, LONG_ROW + 1]
    mill.write("a.jsonl", ["x" * (length - 1) for length in lengths])  # each gets an EOS
    percentiles = mill.run().stats["lengths"]["percentiles"]
    assert [percentiles[name] for name in ("p25", "p50", "p75")] == lengths


@pytest.fixture
def stats_of_split_conversation(mill):
    """One conversation that gives two rows, since the template keeps only the last answer's reasoning."""
    template = mill.folder / "t.jinja"
    template.write_text(talks.TEMPLATE.replace("Bot: {{ m.", "Bot: {{ m.thinking if loop.last }}{{ m."))
    messages = talks.talk("Q1", "A1", "Q2", "A2")
    messages[1]["thinking"] = "Hm."
    talks.write(mill, messages)
    return mill.run(corpus__messages_field="messages", chat__template=template).stats


def test_a_conversation_with_two_rows_is_one_document(stats_of_split_conversation):
    assert stats_of_split_conversation["chat"]["rows"] == 2
    assert stats_of_split_conversation["documents"] == 1


def test_a_conversation_with_two_rows_is_one_document_of_its_group(mill, stats_of_split_conversation):
    (group,) = mill.compare(compare__by="source").outputs[0]["groups"]
    assert group["documents"] == 1


def test_the_chart_of_lengths_gives_shares_of_all_rows(stats_of_split_conversation):
    bars = charts_of(msgspec.convert(stats_of_split_conversation, Stats)).row_lengths
    assert sum(bar.share for bar in bars) == 1
