"""List the shards of a corpus, in the order of the output's rows.

`list_corpus` takes these steps:

1. Walk each entry of `corpus.path`, or each file of `corpus.dataset`.
2. Give each file its *source*: its path below the deepest folder that all entries share.
3. Apply `corpus.include` and `corpus.exclude`, and pass over files that only accompany the data.
4. Decide each file's format, and keep one name of a file that has several.
5. Pass over what would repeat or only describe other files: Dolma's attributes, and archives that lie unpacked.
6. Sort by source, so that the order depends neither on the file system nor on the order of the entries.
"""

import fnmatch
import os
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import xxhash

from pipeline.config import CorpusConfig
from pipeline.config.checks import check_choice
from pipeline.errors import ConfigError, CorpusError, redact
from pipeline.read.formats import FORMATS, SUFFIXES
from pipeline.read.listing.archives import is_archive
from pipeline.read.listing.hub import dataset_files
from pipeline.read.listing.names import (
    ARCHIVES,
    EXCLUDED,
    METADATA,
    NOT_INCLUDED,
    UNKNOWN_FORMAT,
    UNPACKED,
    PassedOver,
    describe,
    format_of,
    is_companion,
    is_markdown,
    matches,
    refuse_if_like_data,
)
from pipeline.read.listing.unpacked import without_unpacked_members
from pipeline.read.listing.walk import FoundFile, Walk, Walker
from pipeline.read.shard import Shard
from pipeline.remote import is_url

# Dolma keeps its annotations of `documents/PATH.jsonl` in `attributes/NAME/PATH.jsonl`.
_DOLMA_ATTRIBUTES = re.compile(r"(?P<folder>.*/)?attributes/[^/]+/(?P<path>.*?)\.json.*")


@dataclass(frozen=True)
class Listing:
    """What a corpus holds.

    Attributes:
        origin: The corpus as the user named it, without credentials. It is used in messages.
        shards: The files to read, sorted by source.
        passed_over: The paths that are not read, by the reason why.
    """

    origin: str
    shards: list[Shard]
    passed_over: PassedOver

    def require_shards(self) -> "Listing":
        """Return this listing, or raise an error if it has no shards."""
        if self.shards:
            return self
        message = f"{self.origin} holds no data files."
        if self.passed_over:
            message += f" Passed over: {describe(self.passed_over)}."
        suffixes = ", ".join([*SUFFIXES, *ARCHIVES])
        raise CorpusError(message, f"Check corpus.path. For names that do not end in {suffixes}, set corpus.format.")


class _Candidate(NamedTuple):
    """A file that the settings select, before its format is known."""

    source: str
    file: FoundFile


def list_corpus(corpus: CorpusConfig) -> Listing:
    check_choice("corpus.format", corpus.format, ("auto", *FORMATS))
    dataset = dataset_files(corpus) if corpus.dataset else None
    paths = dataset.paths if dataset else corpus.paths()
    if not paths:
        raise ConfigError("No corpus is given.", "Add corpus.path=FOLDER, or corpus=sample for a first try.")

    walker = Walker(corpus)
    walks = [walker.walk(path) for path in paths]
    if corpus.split and not corpus.dataset and not walker.found_splits:
        raise ConfigError(
            f"corpus.split={corpus.split} is set, and corpus.path holds no saved DatasetDict.",
            "Give a dataset repository as corpus.dataset, or choose files with corpus.include.",
        )
    root = dataset.root if dataset else _common_root([walk.root for walk in walks])

    # Each of the following steps adds to `passed_over`. The shards are kept by their sources.
    passed_over = walker.passed_over
    candidates = _select_files(walks, root, corpus, passed_over)
    shards = _make_shards(candidates, corpus, passed_over)
    _remove_dolma_attributes(shards, passed_over)
    _remove_unpacked_archives(shards, corpus, passed_over)
    return Listing(
        origin=corpus.dataset or ", ".join(redact(path) for path in paths),
        shards=[_with_rules(shards[source], corpus) for source in sorted(shards)],
        passed_over={reason: sorted(set(names)) for reason, names in sorted(passed_over.items())},
    )


def _common_root(roots: list[str]) -> str:
    """Return the leading steps that all roots share. `os.path.commonpath` would break the `//` of a URL."""
    shared_steps = []
    for steps in zip(*(root.split("/") for root in roots), strict=False):
        if len(set(steps)) > 1:
            break
        shared_steps.append(steps[0])
    return "/".join(shared_steps)


def _select_files(walks: list[Walk], root: str, corpus: CorpusConfig, passed_over: PassedOver) -> list[_Candidate]:
    blocklist_path = _real_path(corpus.blocklist)
    candidates = []
    for walk in walks:
        for file in walk.files:
            relative = file.display_path.removeprefix(root).lstrip("/")
            # A source is stored as text, so any bytes of a name that are not UTF-8 are written as escapes.
            source = os.fsencode(relative).decode("utf-8", "backslashreplace")
            reason = "the blocklist" if file.real_path == blocklist_path else _why_not_selected(file, source, corpus)
            if reason:
                passed_over[reason].append(source)
            else:
                candidates.append(_Candidate(source, file))
    return candidates


def _real_path(path: str | None) -> str | None:
    if path is None or is_url(path):
        return path
    return os.path.realpath(os.path.expanduser(path))


def _why_not_selected(file: FoundFile, source: str, corpus: CorpusConfig) -> str | None:
    # The walk has applied `exclude` too, but to names below its own root, which may lie deeper than the common one.
    if matches(corpus.exclude, source, file.display_path):
        return EXCLUDED
    if corpus.include and not matches(corpus.include, source) and not _may_hold_included_members(file, source, corpus):
        return NOT_INCLUDED
    if not file.named and is_companion(source, corpus):
        return METADATA
    return None


def _may_hold_included_members(file: FoundFile, source: str, corpus: CorpusConfig) -> bool:
    """Return whether this is an archive that was given by name, or that a pattern such as `a.tar/*.txt` leads into."""
    if format_of(source, corpus).format not in ARCHIVES.values():
        return False
    if file.named:
        return True
    depth = source.count("/") + 1
    for pattern in corpus.include:
        leading_steps = "/".join(pattern.split("/")[:depth])
        # Without a dot, as in `*/train.txt`, the pattern is taken to mean folders and not archives.
        if "." in leading_steps and fnmatch.fnmatchcase(source, leading_steps):
            return True
    return False


def _make_shards(candidates: list[_Candidate], corpus: CorpusConfig, passed_over: PassedOver) -> dict[str, Shard]:
    """Return a shard for each file of a known format, by its source."""
    file_types = [format_of(source, corpus, named=file.named) for source, file in candidates]
    has_data = any(file_type.format for file_type in file_types)
    shards_by_real_path: dict[str, Shard] = {}
    for (source, file), (format, compression) in zip(candidates, file_types, strict=True):
        if format is None and is_markdown(source) and (file.named or not has_data):
            format = "text"
        if format is None and file.named:
            raise CorpusError(
                f"The name of {source} does not say what format it has.",
                f"Set corpus.format to one of: {', '.join(FORMATS)}.",
            )
        if format is None:
            refuse_if_like_data(source)
            passed_over[UNKNOWN_FORMAT].append(source)
            continue

        shard = Shard(source, file.location, file.size, file.stamp, format, compression)
        # Links and overlapping paths can reach one file twice. It is read once, under the name that sorts first.
        earlier = shards_by_real_path.get(file.real_path)
        if earlier and earlier.source != source:
            passed_over["named twice"].append(max(earlier.source, source))
        if earlier is None or source <= earlier.source:
            shards_by_real_path[file.real_path] = shard

    shards = list(shards_by_real_path.values())
    _refuse_equal_sources(shards)
    return {shard.source: shard for shard in shards}


def _refuse_equal_sources(shards: list[Shard]) -> None:
    for source, count in Counter(shard.source for shard in shards).items():
        if count > 1:
            raise CorpusError(
                f"Several files of the corpus go by the name {source}. A URL's query is not part of its name.",
                "Give each file a different path, or download them first.",
            )


def _remove_dolma_attributes(shards: dict[str, Shard], passed_over: PassedOver) -> None:
    """Pass over each file under `attributes/` that has a counterpart under `documents/`."""
    suspects = [source for source in shards if "attributes/" in source]
    if not suspects:
        return
    sources_without_suffix = {source.partition(".json")[0] for source in shards}
    for source in suspects:
        match = _DOLMA_ATTRIBUTES.fullmatch(source)
        if match and f"{match['folder'] or ''}documents/{match['path']}" in sources_without_suffix:
            passed_over["Dolma attributes"].append(source)
            del shards[source]


def _remove_unpacked_archives(shards: dict[str, Shard], corpus: CorpusConfig, passed_over: PassedOver) -> None:
    """Pass over each archive whose data also lies unpacked beside it. If only some does, note which members."""
    archives = [shard for shard in shards.values() if is_archive(shard)]
    loose_files = {source: shard for source, shard in shards.items() if not is_archive(shard)}
    for archive in archives:
        if remainder := without_unpacked_members(archive, loose_files, corpus):
            shards[archive.source] = remainder
        else:
            passed_over[UNPACKED].append(archive.source)
            del shards[archive.source]


def _with_rules(shard: Shard, corpus: CorpusConfig) -> Shard:
    """Set `Shard.rules` for an archive or a WET file. It enters the ids of units, so what is hashed must not change.

    An archive's rows depend on which members are chosen, so it must be read again when the patterns change. A WET file
    has no such choice. Its rules are only its format, which existing outputs have in their ids.
    """
    rules: list[object]
    if is_archive(shard):
        rules = [shard.format, corpus.include, corpus.exclude, sorted(shard.unpacked_members)]
    elif shard.format == "wet":
        rules = [shard.format]
    else:
        return shard
    return msgspec.structs.replace(shard, rules=xxhash.xxh3_64_hexdigest(msgspec.json.encode(rules)))
