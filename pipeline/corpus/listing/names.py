"""What a file's name says, in a folder or an archive: its format, its compression, or that it is no data."""

import fnmatch
import os
import re
import shlex
from itertools import accumulate

from pipeline.config import CorpusConfig
from pipeline.corpus.formats import SUFFIXES
from pipeline.errors import CorpusError, some

UNKNOWN_FORMAT = "of no known format"
METADATA = "metadata"
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_SHORT_FORMS = {".tgz": ".tar.gz", ".tzst": ".tar.zst", ".tbz2": ".tar.bz2", ".txz": ".tar.xz"}
ARCHIVES = {".tar": "tar", ".zip": "zip"}
_MARKDOWN = (".md", ".markdown")
_NOT_DATA = {
    "hidden": r"\..*|__MACOSX",
    "temporary": r".*(\.(tmp|temp|part|partial|crdownload|swp|bak|lock|incomplete)|~)|~\$.*|_temporary",
    METADATA: r"readme(\.(md|markdown|txt|rst|adoc|html|pdf))?|_success|_(common_)?metadata|_(committed|started)_\w+"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow",
}
_NOT_DATA_PATTERN = re.compile("|".join(f"(?P<{k}>{v})" for k, v in _NOT_DATA.items()), re.IGNORECASE | re.DOTALL)
# These are data in a source tree, and beside JSON Lines shards they are not.
_COMPANIONS = re.compile(
    r"(licen[cs]e|notice|(md5|sha\d+)sums?)\.txt|(manifest|metadata)\.json|(licen[cs]e|notice|changelog)\.md",
    re.IGNORECASE,
)

_PACKED = r"(\.(gz|zst|bz2|xz))?"
# Rotated and split files, and formats that hold records and that we do not read.
_LIKE_DATA = re.compile(
    r".*\.(jsonl?|ndjson|parquet|csv|tsv|arrow)\.(?!(md5|sha\d*(sum)?|crc|sig|asc|idx|index|meta\w*|dvc)$).+"
    rf"|.*\.(jsonl?|ndjson|parquet|csv|tsv|arrow|txt|tar|tgz|zip|wet){_PACKED}[._-]\d[\d._-]*{_PACKED}"
    rf"|.*\.(jsonlines|jl|avro|orc)(\.\w+)?|part-[\w-]*\d+{_PACKED}",
    re.IGNORECASE,
)


def _suffixes(name: str) -> tuple[str, str | None]:
    stem, suffix = os.path.splitext(name.lower())
    if suffix in _SHORT_FORMS:
        return _suffixes(stem + _SHORT_FORMS[suffix])
    return (os.path.splitext(stem)[1], COMPRESSIONS[suffix]) if suffix in COMPRESSIONS else (suffix, None)


def format_of(name: str, corpus: CorpusConfig, *, named: bool = False) -> tuple[str | None, str | None]:
    """The format in which a file is read, and its compression. A container is one, whatever corpus.format says."""
    suffix, compression = _suffixes(name)
    if suffix in ARCHIVES:
        return ARCHIVES[suffix], compression
    # A crawl's raw responses often lie beside its text. They are passed over unless asked for, and then refused.
    if suffix == ".wet" or (suffix in (".warc", ".wat") and (named or corpus.format != "auto")):
        return "wet", compression
    return SUFFIXES.get(suffix) if corpus.format == "auto" else corpus.format, compression


def is_markdown(name: str) -> bool:
    """Such files are read as text where there is no other data. Beside data, they are its documentation."""
    return _suffixes(name)[0] in _MARKDOWN


def refuse_if_like_data(source: str) -> None:
    """For a file of no known format. To pass it over would lose its documents."""
    if _LIKE_DATA.fullmatch(source.rpartition("/")[2]):
        raise CorpusError(
            f"{source} looks like data, and its name does not say in what format.",
            f"Rename it, set corpus.format, or go on without it: corpus.exclude={shlex.quote(source)}",
        )


def is_asked_for(corpus: CorpusConfig, relative: str) -> bool:
    """Whether corpus.include has the file's very name, which outranks what the name suggests."""
    return any(pattern.removeprefix("./") in (relative, relative.rpartition("/")[2]) for pattern in corpus.include)


def why_not_data(corpus: CorpusConfig, exclude: list[str], relative: str, path: str, *, named: bool) -> str | None:
    """Why a file or folder is passed over, if it is. One that the user has `named` can only be excluded."""
    if matches(exclude, relative, path):
        return "excluded"
    junk = _NOT_DATA_PATTERN.fullmatch(relative.rpartition("/")[2])
    return junk.lastgroup if junk and not named and not is_asked_for(corpus, relative) else None


def is_companion(source: str, corpus: CorpusConfig) -> bool:
    is_named_so = _COMPANIONS.fullmatch(source.rpartition("/")[2]) is not None
    return is_named_so and corpus.format != "text" and not is_asked_for(corpus, source)


def describe(passed_over: dict[str, list[str]]) -> str:
    return "; ".join(f"{len(paths):,} {why} ({some(paths, 3)})" for why, paths in passed_over.items())


def matches(patterns: list[str], relative: str, path: str = "") -> bool:
    """Whether a name or a shell pattern fits the path, its relative form or its last part."""
    names = (relative, relative.rpartition("/")[2], path)
    for pattern in patterns:
        pattern = pattern.removeprefix("./").rstrip("/")
        forms = (pattern, pattern.removeprefix("**/"))
        if pattern in names or any(fnmatch.fnmatchcase(name, form) for name in names if name for form in forms):
            return True
    return False


def matches_within(patterns: list[str], source: str) -> bool:
    """Whether a pattern fits the file, or a folder above it."""
    return bool(patterns) and any(matches(patterns, path) for path in accumulate(source.split("/"), "{}/{}".format))
