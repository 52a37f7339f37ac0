"""Count and summarize whitespace tokens: those that are not special, and whose text is whitespace alone.

Nearly all the figures follow from the histogram of ids. Two need each batch's ids, and are counted in the worker: the
whitespace tokens of each source, and *split runs*. A split run is two or more whitespace tokens in a row, as when an
indent takes four tokens. Many of them mean that a tokenizer with longer whitespace tokens would be cheaper.
"""

from collections import Counter

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.read.batch import Batch
from pipeline.stats.model import RunLength, Share, SplitRuns, Whitespace, WhitespaceToken
from pipeline.stats.sources import ratio
from pipeline.stats.tally import Tally
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText

# The classes of whitespace tokens, in the order of stats.json.
WHITESPACE_CLASSES = ("spaces", "tabs", "newlines", "crlf", "other_unicode", "mixed")
# The classes whose tokens repeat one string, with that string.
_REPEATED_STRINGS = {"spaces": " ", "tabs": "\t", "newlines": "\n", "crlf": "\r\n"}


class WhitespaceCounter:
    """Counts the whitespace tokens of each source, and the split runs."""

    def __init__(self, spec: Spec) -> None:
        is_whitespace_id = np.zeros(spec.size, np.uint8)
        is_whitespace_id[list(TokenText.of_spec(spec).whitespace)] = 1
        self._is_whitespace_id = arrays.numbers(is_whitespace_id)

    def count(self, tally: Tally, batch: Batch, ids: Ragged) -> None:
        # Arrow looks up the ids as they are. NumPy would first copy them into 64 bits, and take three times as long.
        is_whitespace = arrays.view(arrays.take(self._is_whitespace_id, ids.values)).view(bool)
        for name, first_row, end_row in batch.source_runs():
            of_source = is_whitespace[ids.offsets[first_row] : ids.offsets[end_row]]
            tally.source(name).whitespace_tokens += int(np.count_nonzero(of_source))
        _count_split_runs(tally, is_whitespace, ids.offsets)


def _count_split_runs(tally: Tally, is_whitespace: Mask, row_offsets: Ints) -> None:
    """Count the runs of two or more whitespace tokens within a row, and the tokens in them.

    A token *continues* a run if it and the token before it are whitespace. With `_` for a whitespace token:

        tokens       a _ _ _ b _ | _ _ c      (two rows)
        continues    0 0 1 1 0 0 | 0 1 0

    Each step from 0 to 1 is a run, so there are 2. Their tokens are the 3 that continue, and the first of each: 5.
    """
    token_count = len(is_whitespace)
    continues = np.zeros(token_count + 1, bool)  # one longer, since the last offset is the end of the batch
    np.logical_and(is_whitespace[1:], is_whitespace[:-1], out=continues[1:token_count])
    continues[row_offsets] = False  # the token before a row's first belongs to another document
    runs = int(np.count_nonzero(continues[1:] > continues[:-1]))
    tally.events["split_runs"] += runs
    tally.events["split_run_tokens"] += runs + int(np.count_nonzero(continues))


def summarize_whitespace(tally: Tally, token_text: TokenText, total_tokens: int) -> Whitespace:
    added_ids = set(token_text.added_whitespace.values())
    by_token = []
    by_class: Counter[str] = Counter()
    by_length: Counter[int] = Counter()
    for token_id, text in token_text.whitespace.items():
        count = int(tally.tokens[token_id])
        by_token.append(WhitespaceToken(id=token_id, text=text, count=count, added=token_id in added_ids))
        by_class[whitespace_class(text)] += count
        by_length[len(text)] += count

    def share(count: int) -> float:
        return ratio(count, total_tokens)

    whitespace_tokens = by_class.total()
    split_run_tokens = tally.events["split_run_tokens"]
    space_led_tokens = int(tally.tokens[token_text.ids_with_leading_space()].sum())
    return Whitespace(
        tokens=whitespace_tokens,
        share=share(whitespace_tokens),
        by_class={name: Share(by_class[name], share(by_class[name])) for name in WHITESPACE_CLASSES},
        by_run_length=[RunLength(count, share(count), length) for length, count in sorted(by_length.items())],
        split_runs=SplitRuns(split_run_tokens, share(split_run_tokens), runs=tally.events["split_runs"]),
        space_led=Share(space_led_tokens, share(space_led_tokens)),
        by_token=by_token,
    )


def whitespace_class(text: str) -> str:
    """Return the class of a whitespace token's text."""
    for name, repeated in _REPEATED_STRINGS.items():
        if not text.replace(repeated, ""):
            return name
    if not text.strip("\r"):  # many vocabularies spell CRLF as two tokens
        return "crlf"
    has_ordinary_whitespace = any(character in " \t\r\n" for character in text)
    return "mixed" if has_ordinary_whitespace else "other_unicode"
