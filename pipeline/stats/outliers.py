"""Find the files or folders that differ sharply from the rest, and list the most notable ones for stats.json.

An *outlier* deviates in a rate, such as bytes per token, by the rule of `usual.py`. A file is compared with those of
its top-level folder, or with all files if that folder has too few. Unlike the judgement of a delivery, this depends on
nothing but the corpus as it is, so a file stays an outlier for as long as it stands out.
"""

from collections import defaultdict

import msgspec

from pipeline.stats.counts import SourceCounts
from pipeline.stats.model import Breakdown, SourceRow
from pipeline.stats.sources import folder_of, rates
from pipeline.stats.usual import BYTES_PER_TOKEN, UNK_RATE, WHITESPACE_SHARE, FileSet, Usual

# How many files, and how many folders, stats.json lists.
MAX_LISTED = 500
# The rates of a file with fewer tokens vary too much by chance, so it is not judged.
_MIN_TOKENS = 1000
# With fewer files to judge, there is no "rest" to differ from.
_MIN_FILES = 4
_RATES = (BYTES_PER_TOKEN, WHITESPACE_SHARE, UNK_RATE)


def breakdown(sources: list[SourceCounts]) -> Breakdown:
    """Count these files or folders and their outliers, and list the outliers first and then the largest."""
    outliers = find_outliers(sources)
    ranked = sorted(sources, key=lambda source: (source.source not in outliers, -source.tokens, source.source))
    listed = []
    for source in ranked[:MAX_LISTED]:
        fields = msgspec.structs.asdict(source) | rates(source) | {"outlier": outliers.get(source.source, [])}
        listed.append(msgspec.convert(fields, SourceRow))
    return Breakdown(count=len(sources), outliers=len(outliers), listed=listed)


def find_outliers(sources: list[SourceCounts]) -> dict[str, list[str]]:
    """Return the name of each outlier, with the names of the rates in which it stands out."""
    judged = [FileSet([source.source], source) for source in sources if source.tokens >= _MIN_TOKENS]
    if len(judged) < _MIN_FILES:
        return {}
    folders = defaultdict(list)
    for file in judged:
        folders[folder_of(file.counts.source)].append(file)
    in_corpus = Usual(judged)
    outliers = {}
    for files in folders.values():
        usual = Usual(files) if len(files) >= _MIN_FILES else in_corpus
        for file in files:
            if deviations := usual.deviations(file, _RATES):
                outliers[file.counts.source] = [deviation.figure for deviation in deviations]
    return outliers
