"""Measure how well a refresh judges its delivery, and what that costs.

A *delivery* is the files that are new or changed in a refresh. tokenmill counts a *profile* of each file, such as its
share of markup, and compares the delivery's with those of the earlier files. It then warns, or stops the run.

A corpus is refreshed for 30 healthy nights, in which any finding about the delivery is a false alarm. Then each fault
is delivered once, in a file of 2% of the corpus. No document is in the corpus twice.
"""

import gzip
import html
import json
import logging
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

from harness import GPT2, Bench, as_json_lines, report, shards_of

import pipeline
from pipeline.build import commit, evidence
from pipeline.errors import GateError
from pipeline.stats import counter

_NIGHTS = 30
# With the nights, these make 49 files of one size, so that one more is 2% of the corpus.
_FIRST_FILES = 19
_DELIVERY_TOPICS = ("loss", "damage", "difference")
_ERROR_PAGE = "503 Service Unavailable\nThe server is temporarily unable to service your request. Try again later."
# Each fault changes every text. The first two must stop the run, and the others must be the first finding.
_DAMAGE: dict[str, Callable[[str], str]] = {
    "mojibake": lambda text: text.replace("'", "\u2019").encode().decode("cp1252", "replace"),
    "one page": lambda _: _ERROR_PAGE,
}
_DIFFERENCES: dict[str, Callable[[str], str]] = {
    "doubled spaces": lambda text: text.replace(" ", "  "),
    "HTML": lambda text: f"<html><body><p>{html.escape(text)}</p></body></html>",
    "short documents": lambda text: text[:200],
    "special strings": lambda text: f"{text[:500]}<|im_end|>{text[500:]}",
}


def deliveries(bench: Bench) -> None:
    records: list[dict[str, str]] = []
    for shard in shards_of(bench.prose / "once"):
        records += map(json.loads, gzip.decompress(shard.read_bytes()).splitlines())
    random.Random(0).shuffle(records)
    mixed = [record["text"] for record in records]
    portuguese = [record["text"] for record in records if record["source"] == "machado"]
    english = [record["text"] for record in records if record["source"] == "gutenberg"]
    _nights(bench, "400 mixed documents", iter(mixed), 400, portuguese)
    _nights(bench, "30 mixed documents", iter(mixed), 30, portuguese)
    _nights(bench, "30 Portuguese documents", iter(portuguese), 30, english)


def _nights(bench: Bench, name: str, texts: Iterator[str], size: int, other_language: list[str]) -> None:
    """Deliver files of `size` documents, first healthy and then faulty ones. Report the alarms and the misses."""
    corpus = bench.work / name / "corpus"
    corpus.mkdir(parents=True)
    config = _config(bench, corpus, corpus.parent / "out")
    for number in range(_FIRST_FILES):
        (corpus / f"first-{number:02}.jsonl").write_text(as_json_lines(islice(texts, size)))
    pipeline.run(config)

    alarms = []
    for night in range(_NIGHTS):
        (corpus / f"night-{night:02}.jsonl").write_text(as_json_lines(islice(texts, size)))
        if (verdict := _verdict(config)) is not None:
            alarms.append(f"night {night}: {verdict}")
    report(f"{name}: false alarms in {_NIGHTS} healthy nights", len(alarms), "<= 0", *alarms)

    healthy = list(islice(texts, size))
    faults = {fault: list(map(spoil, healthy)) for fault, spoil in (_DAMAGE | _DIFFERENCES).items()}
    faults["another language"] = other_language[-size:]
    missed = []
    for fault, spoiled in faults.items():
        bad_file = corpus / "bad.jsonl"
        bad_file.write_text(as_json_lines(spoiled))
        if _verdict(config) != ("stopped" if fault in _DAMAGE else "difference"):
            missed.append(f"missed: {fault}")
        bad_file.unlink()
        pipeline.run(config)
    report(f"{name}: faults caught, of {len(faults)}", len(faults) - len(missed), f">= {len(faults)}", *missed)


def _verdict(config: pipeline.Config) -> str | None:
    """Refresh, and return what was made of the delivery.

    That is "stopped" if a gate failed, the topic of the first finding if it is about the delivery, and otherwise None.
    """
    try:
        stats: Any = pipeline.run(config).stats
    except GateError:
        return "stopped"
    topics = [finding["topic"] for finding in stats["attention"]]
    return topics[0] if topics and topics[0] in _DELIVERY_TOPICS else None


def delivery_cost(bench: Bench) -> None:
    """Report the share of a run's CPU time that goes to profiles and to judging.

    Two whole runs differ by more than this share by chance, so the steps are timed inside one run.
    """
    steps = [(counter, "count_profiles"), (evidence.Evidence, "delivery"), (commit, "write_profiles")]
    for name, corpus in (("prose", bench.long_prose), ("short", bench.short_prose)):
        bench.clear_output()
        log = bench.work / f"{name}.seconds"
        with ExitStack() as stack:
            for owner, step in steps:
                stack.enter_context(mock.patch.object(owner, step, _timed(getattr(owner, step), log)))
            start = _cpu_seconds()
            pipeline.run(_config(bench, corpus, bench.out))
            total = _cpu_seconds() - start
        judging = sum(map(float, log.read_text().split()))
        report(f"{name}: percent of a run spent on judging", 100 * judging / total, "<= 3", f"{total:.1f} CPU s")


def _timed(step: Callable[..., object], log: Path) -> Callable[..., object]:
    """Return the step so that each call appends its CPU time to a file, which forked workers can do too."""

    def timed_step(*arguments: object) -> object:
        start = time.thread_time()
        result = step(*arguments)
        seconds = time.thread_time() - start
        with log.open("a") as file:
            print(seconds, file=file)
        return result

    return timed_step


def _cpu_seconds() -> float:
    """Return the CPU time of this process, and of its workers that have ended."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def _config(bench: Bench, corpus: Path, out: Path) -> pipeline.Config:
    logging.getLogger("tokenmill").setLevel(logging.ERROR)
    config = pipeline.Config(workers=1)
    config.tokenizer.path = str(bench.tokenizer_path(GPT2))
    config.corpus.path = str(corpus)
    config.output.dir = str(out)
    return config
