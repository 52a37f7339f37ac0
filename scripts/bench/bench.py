"""Time tokenmill against its peers and against itself. docs/performance.md has the method.

Every figure is a ratio of medians from one run, since times drift from day to day.
"""

import argparse
import compileall
import os
import tempfile
from pathlib import Path

import conversations
import filtering
import growth
import packing
import selecting
import tokenizing
from harness import HERE, Bench
from huggingface_hub.utils.tqdm import disable_progress_bars

# Each measurement, and the option that names its corpus.
SECTIONS = {
    section.__name__: (section, corpus)
    for corpus, sections in {
        "corpus": (
            *(tokenizing.formats, tokenizing.peers, tokenizing.workers, tokenizing.refresh),
            *(tokenizing.files, tokenizing.driver, tokenizing.other_tokenizers, tokenizing.scale),
        ),
        "prose": (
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
            filtering.quality,
            filtering.domains,
            filtering.masking,
            filtering.exports,
            growth.growth,
        ),
    }.items()
    for section in sections
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--corpus", default="", help="has the folders gz, jsonl, zst and parquet, with the same documents"
    )
    parser.add_argument("--prose", default="", help="has the folders prose, short and once, of gzipped JSON Lines")
    parser.add_argument("--tokenizers", type=Path, nargs="+", default=[], help="folders of tokenizers' folders")
    parser.add_argument("--baseline", default="0b26742", help="the commit to compare with (default: the first release)")
    parser.add_argument("--oracle", required=True, help="a Python that has transformers and datatrove")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=SECTIONS)
    options = parser.parse_args()
    names = options.only or [name for name, (_, corpus) in SECTIONS.items() if getattr(options, corpus)]
    if not names or not all(getattr(options, SECTIONS[name][1]) for name in names):
        parser.error("A corpus is missing. Run: make bench CORPUS=FOLDER PROSE=FOLDER")
    compileall.compile_dir(HERE.parents[1] / "pipeline", quiet=1)
    os.environ |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    disable_progress_bars()
    print("| Measure | Figure | Target | | Medians |\n| --- | ---: | --- | --- | --- |")
    corpora = Path(options.corpus).resolve(), Path(options.prose).resolve()
    folders = [folder.resolve() for folder in options.tokenizers]
    for name in names:
        with tempfile.TemporaryDirectory() as work:
            SECTIONS[name][0](Bench(*corpora, folders, options.baseline, Path(work), options.oracle, options.rounds))


if __name__ == "__main__":
    main()
