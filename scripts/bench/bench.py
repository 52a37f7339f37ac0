"""Time tokenmill against other tools and against itself, and print the results as a Markdown table.

`make bench` runs this, and docs/performance.md describes the corpora and records the results. A machine's speed drifts
from day to day, so nearly every figure is a ratio of two times from the same run. Most have a target, and the table
says whether it was met. A missed target does not fail the run.

Each row is printed as soon as it is known, and the headline measurements come first. If a measurement fails, its error
is printed and the next one starts. The exit code is then 1.

    timing.py    times whole processes, in turns
    harness.py   builds the commands to time, and prints a row of the table
    rivals.py    the other tools' ways of doing the same work
    simulate.py  a run over a huge corpus that does not exist
    the others   the measurements: each is a function that takes a `Bench`, and is listed below
"""

import argparse
import compileall
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import comparing
import conversations
import deliveries
import filtering
import growth
import packing
import selecting
import tokenizing
import vocabularies
import whole_job
from harness import REPOSITORY, Bench, print_row, print_table_header
from huggingface_hub.utils.tqdm import disable_progress_bars


class Measurement(NamedTuple):
    run: Callable[[Bench], None]
    corpus_option: str  # the option that gives its corpus: "corpus" or "prose"


_ON_CORPUS = [
    tokenizing.formats,
    tokenizing.peers,
    tokenizing.workers,
    tokenizing.refresh,
    tokenizing.files,
    tokenizing.driver,
    tokenizing.other_tokenizers,
    tokenizing.scale,
]
_ON_PROSE = [
    tokenizing.short,
    tokenizing.families,
    tokenizing.wordpiece,
    tokenizing.one_file,
    tokenizing.archives,
    conversations.chat,
    packing.mix,
    packing.mix_scale,
    packing.show,
    selecting.dedup,
    selecting.dedup_recall,
    selecting.dedup_peer,
    selecting.dedup_scale,
    whole_job.whole_job,
    filtering.quality,
    filtering.domains,
    filtering.masking,
    filtering.exports,
    deliveries.deliveries,
    deliveries.delivery_cost,
    growth.growth,
    vocabularies.training,
    vocabularies.extension,
    comparing.compare,
]
# `--only` chooses a measurement by the name of its function.
MEASUREMENTS = {run.__name__: Measurement(run, "corpus") for run in _ON_CORPUS}
MEASUREMENTS |= {run.__name__: Measurement(run, "prose") for run in _ON_PROSE}
# The measurements whose figures the README quotes. They run first, and get more rounds than the others.
HEADLINES = ["families", "formats", "short", "whole_job"]


def main() -> None:
    options = _parse_options()
    # Without this, a machine that does not cache bytecode would compile our code in every timed process.
    compileall.compile_dir(REPOSITORY / "pipeline", quiet=1)
    os.environ |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    disable_progress_bars()

    print_table_header()
    failed = []
    for name in options.only:
        start = time.monotonic()
        try:
            _measure(name, options)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        outcome = "FAILED" if name in failed else "done"
        print_row(f"*{name}*", verdict=outcome, details=f"after {time.monotonic() - start:.0f} s")
    if failed:
        sys.exit(f"These measurements failed: {' '.join(failed)}. To repeat them, give their names to --only.")


def _measure(name: str, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(
            corpus=Path(options.corpus).resolve(),
            prose=Path(options.prose).resolve(),
            tokenizer_folders=[folder.resolve() for folder in options.tokenizers],
            baseline=options.baseline,
            work=Path(work),
            oracle_python=options.oracle,
            rounds=options.rounds if name in HEADLINES else options.other_rounds,
        )
        MEASUREMENTS[name].run(bench)


def _parse_options() -> argparse.Namespace:
    """Read the command line. Without `--only`, every measurement is chosen whose corpus is given."""
    parser = argparse.ArgumentParser(description="Time tokenmill against other tools and against itself.")
    parser.add_argument(
        "--corpus", default="", help="a folder with the same documents in gz/, jsonl/, zst/ and parquet/"
    )
    parser.add_argument("--prose", default="", help="a folder with gzipped JSON Lines in prose/, short/ and once/")
    parser.add_argument("--tokenizers", type=Path, nargs="+", default=[], help="folders that hold tokenizers' folders")
    parser.add_argument("--baseline", default="0b26742", help="the commit to compare with (default: the first release)")
    parser.add_argument("--oracle", required=True, help="a Python interpreter that has transformers and datatrove")
    parser.add_argument("--rounds", type=int, default=5, help=f"the rounds of {', '.join(HEADLINES)} (default: 5)")
    parser.add_argument("--other-rounds", type=int, default=3, help="the rounds of the other measurements (default: 3)")
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, help="the measurements to make, in this order")
    options = parser.parse_args()

    possible = [name for name, measurement in MEASUREMENTS.items() if getattr(options, measurement.corpus_option)]
    options.only = options.only or sorted(possible, key=lambda name: name not in HEADLINES)
    if not options.only or not set(options.only) <= set(possible):
        parser.error("A corpus is missing. Run: make bench CORPUS=FOLDER PROSE=FOLDER")
    if min(options.rounds, options.other_rounds) < 1:
        parser.error("A measurement needs at least one round.")
    return options


if __name__ == "__main__":
    main()
