"""Judge a file by its name: which format and compression it has, or why it is not data.

    train-001.jsonl.zst       JSON Lines, compressed with zstd
    .cache, a.tmp, README.md  passed over as hidden, temporary or metadata
    LICENSE.txt               passed over as metadata, unless corpus.format=text says that all files are text
    logo.png                  passed over as of no known format
    train.jsonl.1             an error: it looks like data, and passing it over would lose documents

The same rules hold in a folder, in a bucket and inside an archive. The user outranks them: a file that is named in
`corpus.path` or `corpus.include` is read whatever its name suggests, and only `corpus.exclude` outranks that.
"""

import fnmatch
import os
import re
import shlex
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from pipeline.config import CorpusConfig
from pipeline.errors import CorpusError, some
from pipeline.read.formats import SUFFIXES

# The paths that are not read, by the reason why.
PassedOver = dict[str, list[str]]

# The reasons that several modules give or look for.
UNKNOWN_FORMAT = "of no known format"
METADATA = "metadata"
EXCLUDED = "excluded"
NOT_INCLUDED = "not in corpus.include"
UNPACKED = "unpacked beside it"

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
ARCHIVES = {".tar": "tar", ".zip": "zip"}
_ABBREVIATED_SUFFIXES = {".tgz": ".tar.gz", ".tzst": ".tar.zst", ".tbz2": ".tar.bz2", ".txz": ".tar.xz"}
_MARKDOWN_SUFFIXES = (".md", ".markdown")

# The names of files and folders that are never data, by the reason that is given for them.
_NON_DATA_NAMES = {
    "hidden": r"\..*|__MACOSX",
    "temporary": r".*(\.(tmp|temp|part|partial|crdownload|swp|bak|lock|incomplete)|~)|~\$.*|_temporary",
    METADATA: (
        r"readme(\.(md|markdown|txt|rst|adoc|html|pdf))?"
        r"|_success|_(common_)?metadata|_(committed|started)_\w+"  # Spark and its kin write these.
        r"|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow"  # The `datasets` library writes these.
    ),
}
# One pattern for all of them, in which the name of the group that matches is the reason.
_NON_DATA_NAME = re.compile(
    "|".join(f"(?P<{reason}>{pattern})" for reason, pattern in _NON_DATA_NAMES.items()), re.IGNORECASE | re.DOTALL
)
# Files that accompany a dataset. They are not data beside JSON Lines shards, but in a tree of source code they are.
_COMPANION_NAME = re.compile(
    r"(licen[cs]e|notice|(md5|sha\d+)sums?)\.txt|(manifest|metadata)\.json|(licen[cs]e|notice|changelog)\.md",
    re.IGNORECASE,
)

_MAYBE_COMPRESSED = r"(\.(gz|zst|bz2|xz))?"
# Names of no known format that probably hold documents.
_DATA_LIKE_NAME = re.compile(
    # A known suffix and then another, as in `a.jsonl.lz4`, unless that marks a checksum or an index.
    r".*\.(jsonl?|ndjson|parquet|csv|tsv|arrow)\.(?!(md5|sha\d*(sum)?|crc|sig|asc|idx|index|meta\w*|dvc)$).+"
    # A rotated or split file, as in `a.txt.1` or `a.tar.gz.001`.
    rf"|.*\.(jsonl?|ndjson|parquet|csv|tsv|arrow|txt|tar|tgz|zip|wet){_MAYBE_COMPRESSED}"
    rf"[._-]\d[\d._-]*{_MAYBE_COMPRESSED}"
    # A format of records that we do not read.
    r"|.*\.(jsonlines|jl|avro|orc)(\.\w+)?"
    # The output of Hadoop or Spark, as in `part-00000`.
    rf"|part-[\w-]*\d+{_MAYBE_COMPRESSED}",
    re.IGNORECASE,
)


class FileType(NamedTuple):
    """How a file is read. The format is None if it is unknown."""

    format: str | None
    compression: str | None


def format_of(name: str, corpus: CorpusConfig, *, named: bool = False) -> FileType:
    """Return how the file with this name is read. `named` says that the user gave the file by its name.

    `corpus.format` overrides the suffix, except for archives and WET files, which no other reader could read.
    """
    suffix, compression = _suffix_and_compression(name)
    if suffix in ARCHIVES:
        return FileType(ARCHIVES[suffix], compression)
    # A crawl's raw responses often lie beside its text. They are normally passed over. If the user asks for them, they
    # go to the WET reader, which refuses them and says why.
    is_wanted_crawl_file = suffix in (".warc", ".wat") and (named or corpus.format != "auto")
    if suffix == ".wet" or is_wanted_crawl_file:
        return FileType("wet", compression)
    if corpus.format != "auto":
        return FileType(corpus.format, compression)
    return FileType(SUFFIXES.get(suffix), compression)


def _suffix_and_compression(name: str) -> tuple[str, str | None]:
    """Return (".jsonl", "gzip") for `a.JSONL.gz`, and (".csv", None) for `a.csv`."""
    base, suffix = os.path.splitext(name.lower())
    if suffix in _ABBREVIATED_SUFFIXES:
        return _suffix_and_compression(base + _ABBREVIATED_SUFFIXES[suffix])
    if suffix in COMPRESSIONS:
        return os.path.splitext(base)[1], COMPRESSIONS[suffix]
    return suffix, None


def is_markdown(name: str) -> bool:
    """Return whether this is a Markdown file. It is read as text only if there is no other data for it to describe."""
    suffix, _ = _suffix_and_compression(name)
    return suffix in _MARKDOWN_SUFFIXES


def refuse_if_like_data(source: str) -> None:
    """Raise an error if a file of no known format probably holds documents, and so must not be passed over."""
    if _DATA_LIKE_NAME.fullmatch(base_name(source)):
        raise CorpusError(
            f"{source} looks like data, and its name does not say in what format.",
            f"Rename it, set corpus.format, or go on without it: corpus.exclude={shlex.quote(source)}",
        )


def why_not_data(corpus: CorpusConfig, exclude: list[str], relative: str, path: str, *, named: bool) -> str | None:
    """Return the reason to pass over a file or folder, if there is one. Only `exclude` applies to a `named` file.

    `relative` is its path below the corpus's folder, and `path` is its full one. `exclude` is `corpus.exclude`, with
    any further spellings that the caller has added.
    """
    if matches(exclude, relative, path):
        return EXCLUDED
    non_data = _NON_DATA_NAME.fullmatch(base_name(relative))
    if not non_data or named or is_included_by_name(corpus, relative):
        return None
    return non_data.lastgroup


def is_companion(source: str, corpus: CorpusConfig) -> bool:
    """Return whether the file only accompanies the data, as a licence or a list of checksums does."""
    if not _COMPANION_NAME.fullmatch(base_name(source)):
        return False
    return corpus.format != "text" and not is_included_by_name(corpus, source)


def is_included_by_name(corpus: CorpusConfig, relative: str) -> bool:
    """Return whether `corpus.include` has the file's exact name or path, and not just a wildcard that matches it."""
    return any(pattern.removeprefix("./") in (relative, base_name(relative)) for pattern in corpus.include)


def matches(patterns: list[str], relative: str, path: str = "") -> bool:
    """Return whether a name or a shell pattern matches a file's relative path, its base name or its full path."""
    names = (relative, base_name(relative), path)
    for pattern in patterns:
        pattern = pattern.removeprefix("./").rstrip("/")
        if pattern in names:  # A literal name may have brackets, which `fnmatch` would misread.
            return True
        # `**/x` must also match an `x` that is in no folder.
        for form in (pattern, pattern.removeprefix("**/")):
            if any(name and fnmatch.fnmatchcase(name, form) for name in names):
                return True
    return False


def matches_within(patterns: list[str], source: str) -> bool:
    """Return whether a pattern matches the file, or a folder above it."""
    return bool(patterns) and any(matches(patterns, path) for path in leading_paths(source))


def leading_paths(path: str) -> Iterator[str]:
    """Yield `a`, `a/b` and `a/b/c` for the path `a/b/c`."""
    return accumulate(path.split("/"), "{}/{}".format)


def base_name(path: str) -> str:
    return path.rpartition("/")[2]


def describe(passed_over: PassedOver) -> str:
    """Summarize what was passed over for a message, as in "2 hidden (.git, .env); 1 metadata (README.md)"."""
    return "; ".join(f"{len(paths):,} {reason} ({some(paths, 3)})" for reason, paths in passed_over.items())
