"""The shards of a corpus, in the order of the output's rows."""

import fnmatch
import os
import re
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

import msgspec
import xxhash

from pipeline.config import CorpusConfig
from pipeline.config.checks import check_choice
from pipeline.corpus.formats import FORMATS, SUFFIXES
from pipeline.corpus.listing.archives import is_archive, without_unpacked
from pipeline.corpus.listing.names import (
    ARCHIVES,
    METADATA,
    UNKNOWN_FORMAT,
    describe,
    format_of,
    is_companion,
    is_markdown,
    matches,
    refuse_if_like_data,
)
from pipeline.corpus.listing.walk import Found, Walker, data_files
from pipeline.corpus.shard import Shard
from pipeline.errors import ConfigError, CorpusError, redact
from pipeline.remote import is_url

_DOLMA = "Dolma attributes"


@dataclass(frozen=True)
class Listing:
    """`passed_over` has the paths that are not read, by reason."""

    origin: str
    shards: list[Shard]
    passed_over: dict[str, list[str]]

    def require_shards(self) -> "Listing":
        if not self.shards:
            passed = f" Passed over: {describe(self.passed_over)}." if self.passed_over else ""
            raise CorpusError(
                f"{self.origin} holds no data files.{passed}",
                f"Check corpus.path. For names that do not end in {', '.join([*SUFFIXES, *ARCHIVES])}, "
                "set corpus.format.",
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
    root = _common_root([folder for folder, _ in walks]) if root is None else root
    passed_over = walker.passed_over
    files = []
    blocklist = _real(corpus.blocklist)
    for found in (found for _, walk in walks for found in walk):
        source = os.fsencode(found.shown.removeprefix(root).lstrip("/")).decode("utf-8", "backslashreplace")
        if reason := "the blocklist" if found.real == blocklist else _not_data(found, source, corpus):
            passed_over[reason].append(source)
        else:
            files.append((found, source))
    shards = _shards(files, corpus, passed_over)
    for source in _dolma_attributes(shards):
        passed_over[_DOLMA].append(shards.pop(source).source)
    loose = {source: shard for source, shard in shards.items() if not is_archive(shard)}
    for source, shard in list(shards.items()):
        if is_archive(shard) or shard.format == "wet":
            if own := without_unpacked(shard, loose, corpus) if is_archive(shard) else shard:
                shards[source] = msgspec.structs.replace(own, rules=_rules(own, corpus))
            else:
                passed_over["unpacked beside it"].append(shards.pop(source).source)
    origin = corpus.dataset or ", ".join(redact(path) for path in paths)
    reasons = {reason: sorted(set(names)) for reason, names in sorted(passed_over.items())}
    return Listing(origin, [shards[source] for source in sorted(shards)], reasons)


def _real(path: str | None) -> str | None:
    return path if path is None or is_url(path) else os.path.realpath(os.path.expanduser(path))


def _shards(
    files: list[tuple[Found, str]], corpus: CorpusConfig, passed_over: dict[str, list[str]]
) -> dict[str, Shard]:
    kinds = [format_of(source, corpus, named=found.named) for found, source in files]
    has_data = any(format for format, _ in kinds)
    by_file: dict[str, Shard] = {}
    for (found, source), (format, compression) in zip(files, kinds, strict=True):
        if format is None and is_markdown(source) and (found.named or not has_data):
            format = "text"
        if format is None and found.named:
            raise CorpusError(
                f"The name of {source} does not say what format it has.",
                f"Set corpus.format to one of: {', '.join(FORMATS)}.",
            )
        if format is None:
            refuse_if_like_data(source)
            passed_over[UNKNOWN_FORMAT].append(source)
            continue
        shard = Shard(source, found.location, found.size, found.stamp, format, compression)
        first, second = sorted((shard, by_file.get(found.real, shard)), key=lambda shard: shard.source)
        by_file[found.real] = first
        if second.source != first.source:
            passed_over["named twice"].append(second.source)
    if twins := [source for source, count in Counter(s.source for s in by_file.values()).items() if count > 1]:
        raise CorpusError(
            f"Several files of the corpus go by the name {twins[0]}. A URL's query is not part of its name.",
            "Give each file a path of its own, or download them first.",
        )
    return {shard.source: shard for shard in by_file.values()}


def _dolma_attributes(shards: dict[str, Shard]) -> list[str]:
    """Dolma keeps what it knows of `documents/PATH` in `attributes/NAME/PATH`."""
    found = {
        s: m for s in shards if "attributes/" in s and (m := re.fullmatch(r"(.*/)?attributes/[^/]+/(.*?)\.json.*", s))
    }
    documents = {source.partition(".json")[0] for source in shards} if found else set()
    return [source for source, match in found.items() if f"{match[1] or ''}documents/{match[2]}" in documents]


def _rules(shard: Shard, corpus: CorpusConfig) -> str:
    """The patterns choose among an archive's members, so its rows depend on them."""
    chosen = [corpus.include, corpus.exclude, sorted(shard.skipped)] if is_archive(shard) else []
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode([shard.format, *chosen]))


def _common_root(roots: list[str]) -> str:
    levels = zip(*(root.split("/") for root in roots), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _not_data(found: Found, source: str, corpus: CorpusConfig) -> str | None:
    if matches(corpus.exclude, source, found.shown):  # with several roots, the walk saw shorter names
        return "excluded"
    if corpus.include and not matches(corpus.include, source):
        # An archive is opened if it is given by name, or if a pattern leads into it.
        heads = ("/".join(pattern.split("/")[: source.count("/") + 1]) for pattern in corpus.include)
        is_wanted = found.named or any(fnmatch.fnmatchcase(source, head) and "." in head for head in heads)
        if not (is_wanted and format_of(source, corpus)[0] in ARCHIVES.values()):
            return "not in corpus.include"
    return METADATA if not found.named and is_companion(source, corpus) else None
