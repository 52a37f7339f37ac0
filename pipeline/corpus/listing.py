"""The shards of a corpus, in the order of the output's rows."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

from pipeline.config import CorpusConfig, check_choice
from pipeline.corpus.formats import FORMATS, SUFFIXES, kind_of
from pipeline.corpus.hub import data_files
from pipeline.corpus.shard import Shard
from pipeline.corpus.walk import Found, Walker, matches
from pipeline.errors import ConfigError, CorpusError, redact, some

UNKNOWN_FORMAT = "of no known format"
# These are data in a source tree, and beside JSON Lines shards they are not.
_COMPANIONS = re.compile(r"(licen[cs]e|notice|(md5|sha\d+)sums?)\.txt|(manifest|metadata)\.json", re.IGNORECASE)


@dataclass(frozen=True)
class Listing:
    """`passed_over` has the paths that are not read, by reason."""

    origin: str
    shards: list[Shard]
    passed_over: dict[str, list[str]]

    def describe_passed_over(self) -> str:
        return "; ".join(f"{len(paths):,} {why} ({some(paths, 3)})" for why, paths in self.passed_over.items())

    def require_shards(self) -> "Listing":
        if not self.shards:
            passed = f" Passed over: {self.describe_passed_over()}." if self.passed_over else ""
            raise CorpusError(
                f"{self.origin} holds no data files.{passed}",
                f"Check corpus.path. For names that do not end in {', '.join(SUFFIXES)}, set corpus.format.",
            )
        return self


def list_corpus(corpus: CorpusConfig) -> Listing:
    check_choice("corpus.format", corpus.format, ("auto", *FORMATS))
    root, paths = data_files(corpus) if corpus.dataset else (None, corpus.paths())
    if not paths:
        raise ConfigError("No corpus is given.", "Add corpus.path=FOLDER, or corpus=sample for a first try.")
    walker = Walker(corpus)
    walks = [walker.walk(path) for path in paths]
    if corpus.split and not corpus.dataset and not walker.found_splits:
        raise ConfigError(
            f"corpus.split={corpus.split} is set, and corpus.path holds no saved DatasetDict.",
            "Give a dataset repository as corpus.dataset, or choose files with corpus.include.",
        )
    if root is None:
        root = _common_root([folder for folder, _ in walks])
    by_file: dict[str, Shard] = {}
    for found in (found for _, files in walks for found in files):
        source = os.fsencode(found.shown.removeprefix(root).lstrip("/")).decode("utf-8", "backslashreplace")
        if reason := _not_data(found, source, corpus):
            walker.passed_over[reason].append(source)
            continue
        format, compression = kind_of(source)
        format = corpus.format if corpus.format != "auto" else str(format)
        shard = Shard(source, found.location, found.size, found.stamp, format, compression)
        first, second = sorted((shard, by_file.get(found.real, shard)), key=lambda shard: shard.source)
        by_file[found.real] = first
        if second.source != first.source:
            walker.passed_over["named twice"].append(second.source)
    if twins := [source for source, count in Counter(s.source for s in by_file.values()).items() if count > 1]:
        raise CorpusError(
            f"Several files of the corpus go by the name {twins[0]}. A URL's query is not part of its name.",
            "Give each file a path of its own, or download them first.",
        )
    origin = corpus.dataset or ", ".join(redact(path) for path in paths)
    passed_over = {reason: sorted(set(names)) for reason, names in sorted(walker.passed_over.items())}
    return Listing(origin, sorted(by_file.values(), key=lambda shard: shard.source), passed_over)


def _common_root(roots: list[str]) -> str:
    levels = zip(*(root.split("/") for root in roots), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _not_data(found: Found, source: str, corpus: CorpusConfig) -> str | None:
    if matches(corpus.exclude, source, found.shown):  # with several roots, the walk saw shorter names
        return "excluded"
    if corpus.include and not matches(corpus.include, source):
        return "not in corpus.include"
    if corpus.format != "text" and not found.named and _COMPANIONS.fullmatch(source.rpartition("/")[2]):
        return "metadata"
    if corpus.format != "auto" or kind_of(source)[0]:
        return None
    if found.named:
        raise CorpusError(
            f"The name of {source} does not say what format it has.",
            f"Set corpus.format to one of: {', '.join(FORMATS)}.",
        )
    return UNKNOWN_FORMAT
