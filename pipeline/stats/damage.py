"""Measure the damage in a delivered file: its documents that have mojibake, or that are copies of one text.

Some corpora have both by nature, as scanned books have replacement characters and a log repeats its lines. So only the
share beyond what the earlier files have counts. That is the *excess*, which `gates.max_damaged` limits.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pipeline.stats.counts import CommonText
from pipeline.stats.sources import ratio
from pipeline.stats.usual import FileSet, usual_range

# Fewer damaged documents than this are an accident, whatever their share.
_MIN_DAMAGED = {"mojibake": 5, "copies": 8}
# The excess must be this many standard deviations more than the usual share would give by chance.
_MIN_STANDARD_DEVIATIONS = 3
# A short line such as "Thanks!" repeats by nature among other short lines, unless the file has hardly anything else.
_SHORT_TEXT_BYTES = 40
_SHORT_LINES_MEAN_BYTES = 200  # the other documents are short lines if their mean is below this
_MAX_NATURAL_SHARE = 0.9


class Harm(NamedTuple):
    """The damage in some files, of the kinds of which they have more than is usual."""

    kind: str  # the kind with the larger excess: "mojibake" or "copies"
    damaged: int  # documents
    usual: float  # the share of such documents in the earlier files
    excess: float


def measure_damage(files: FileSet, references: Iterable[Sequence[FileSet]]) -> Harm | None:
    """Return the damage beyond what is usual, if there is any.

    Each of the `references` is a list of earlier files. Damage that is usual in any one of them is no excess. Where
    nothing is known of earlier files, all damage is excess.
    """
    suspect = {kind: damaged for kind, damaged in _damaged(files).items() if damaged >= _MIN_DAMAGED[kind]}
    if not suspect:
        return None
    usual_shares = dict.fromkeys(suspect, 0.0)
    for reference in references:
        known = [(_damaged(earlier), earlier.counts.documents) for earlier in reference if earlier.profile]
        if not known:
            continue
        for kind in usual_shares:
            _, high = usual_range([ratio(damaged[kind], documents) for damaged, documents in known])
            usual_shares[kind] = max(usual_shares[kind], high)

    documents = files.counts.documents
    harms = []
    for kind, damaged in suspect.items():
        usual = usual_shares[kind]
        excess = damaged / documents - usual
        if excess > _MIN_STANDARD_DEVIATIONS * math.sqrt(usual * (1 - usual) / documents):
            harms.append(Harm(kind, damaged, usual, excess))
    if not harms:
        return None
    return Harm(
        kind=max(harms, key=lambda harm: harm.excess).kind,
        damaged=sum(harm.damaged for harm in harms),
        usual=sum(harm.usual for harm in harms),
        excess=sum(harm.excess for harm in harms),
    )


def most_common_text(files: FileSet) -> tuple[int, CommonText] | None:
    """Return the hash and the count of the text that has the most copies, leaving aside those that are natural."""
    texts = files.profile.common_texts if files.profile else {}
    repeated = [(text_hash, text) for text_hash, text in texts.items() if not _is_natural(text, files)]
    return max(repeated, key=lambda item: item[1].documents, default=None)


def _damaged(files: FileSet) -> dict[str, int]:
    """Return the number of damaged documents of each kind."""
    common = most_common_text(files)
    return {"mojibake": files.profile.mojibake if files.profile else 0, "copies": common[1].documents if common else 0}


def _is_natural(text: CommonText, files: FileSet) -> bool:
    """Whether a text occurs only once, or is a short line that repeats among other short lines."""
    counts = files.counts
    if text.documents == 1:
        return True
    is_short = text.text_bytes < _SHORT_TEXT_BYTES
    fills_the_file = text.documents >= _MAX_NATURAL_SHARE * counts.documents
    if not is_short or fills_the_file:
        return False
    bytes_of_others = counts.text_bytes - text.documents * text.text_bytes
    return bytes_of_others < _SHORT_LINES_MEAN_BYTES * (counts.documents - text.documents)
