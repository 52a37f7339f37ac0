"""report.html opens with tonight's delivery, and charts the nights so that a slow drift shows."""

import random

import pytest

from pipeline.report.nights import nights_of
from pipeline.stats.history import DeliveryFigures, Run
from tests.support.browser import SCRIPT, opened
from tests.support.nights import garbled, good_nights, pages, stopped

pytestmark = pytest.mark.long


def history(whitespace_shares):
    """A large corpus, which deliveries with these shares do not move."""
    common = {
        "documents": 100,
        "tokens": 9000,
        "bytes_per_token": 4.0,
        "unk_rate": 0,
        "special_literals": 0,
        "rejected": 0,
    }
    runs = []
    for number, share in enumerate(whitespace_shares, 2):
        delivery = DeliveryFigures(files=1, whitespace_share=share, lost_files=0, lost_documents=0, **common)
        run = {"time": "2026-01-01", "status": "published", "snapshot": number, "previous": number - 1}
        runs.append(Run(whitespace_share=0.05, new_findings=0, delivery=delivery, **run, **common))
    return runs


def whitespace_chart(shares):
    (chart,) = [chart for chart in nights_of(history(shares)).charts if chart.title == "Whitespace share"]
    return chart


def test_a_slow_drift_fills_the_chart_even_beside_one_wild_night():
    rng = random.Random(0)
    shares = [0.05 * 1.005**night + rng.gauss(0, 0.0005) for night in range(30)]
    shares[12] = 0.6
    chart = whitespace_chart(shares)
    heights = [float(point.split(",")[1]) for point in chart.trend.split()]
    bottom, _, top = (y for y, _ in chart.ticks)
    assert heights[0] - heights[-1] > 0.6 * (bottom - top)
    assert [index for index, dot in enumerate(chart.dots) if dot.off_axis] == [12]
    assert chart.has_drifted


@pytest.mark.slow
def test_a_drift_that_no_night_was_flagged_for_is_named_at_the_top(mill):
    mill.keys["workers"] = 1
    for night in range(15):
        mill.write(f"night-{night}.jsonl", [text + "\n." * night for text in pages(0)])
        stats = mill.run().stats
        assert stats["delivery"]["differences"] == []
    with opened(mill.out / "report.html", 1280) as page:
        assert "Whitespace share: the deliveries have drifted." in page.inner_text("#delivery")


def test_noise_is_not_called_a_drift():
    rng = random.Random(0)
    assert not any(whitespace_chart([rng.gauss(0.05, 0.005) for _ in range(30)]).has_drifted for _ in range(50))


def test_only_the_last_year_is_drawn():
    assert len(whitespace_chart([0.05] * 1000).dots) == 365


@pytest.mark.parametrize("width", [1280, 360])
def test_the_pages_of_a_good_night_and_of_a_stopped_one(mill, width):
    good_nights(mill, 1, 2, 3)
    delivered = sum(row["length"] for row in mill.rows() if row["source"] == "night-3.jsonl")
    mill.write(f"{SCRIPT}.jsonl", garbled(4))
    stopped(mill)
    with opened(mill.out / "report.html", width) as page:
        assert page.locator("section").first.get_attribute("id") == "delivery"
        assert f"{delivered:,}" in page.inner_text("#delivery")
        assert page.locator("#nights svg").count() == 6
        assert page.locator("#nights figure", has_text="Bytes per token").locator(".dot").count() == 2
        assert page.locator("#nights svg").first.bounding_box()["height"] > 100
    with opened(mill.out / "stopped.html", width) as page:
        assert "nothing was published" in page.inner_text("#delivery .note.bad")
        assert f"{SCRIPT}.jsonl, 30 of 30 documents have mojibake" in page.inner_text("#delivery")
        assert page.locator("#nights figure", has_text="Bytes per token").locator(".dot.stopped").count() == 1


def test_stats_writes_the_same_report_whatever_has_happened_since(mill):
    good_nights(mill, 1, 2, 3)
    mill.rollback(snapshot=2)
    reports = {number: (mill.out / f"snapshots/{number:06}/report.html").read_bytes() for number in (3, 4)}
    mill.write("bad.jsonl", garbled(4))
    stopped(mill)
    mill.gc(gc__keep=2)
    for number, page in reports.items():
        mill.statistics(snapshot=number)
        assert (mill.out / f"snapshots/{number:06}/report.html").read_bytes() == page
    assert b"has the rows of snapshot 2" in reports[4]
