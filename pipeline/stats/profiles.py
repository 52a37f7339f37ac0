"""Count each file's *profile*: the signs by which a damaged or strange file is told from an ordinary one.

`Profile` in `counts.py` lists them. A worker counts them for each batch, and has about 3% of its time for that. So:

- Copies are found among the hashes of the texts, which the spot checks need anyway.
- Markup, doubled spaces and the mix of tokens are counted in a sample: up to 64 documents of each file in the batch.
- Mojibake is looked for in that sample first. Only if the sample has any is the whole batch searched. If a quarter
  of the documents have it, less than one batch in a million is missed. A few stray documents often are.

A snapshot keeps its files' profiles in profiles.parquet, for the next run to compare its delivery with.
"""

from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.read.batch import Batch
from pipeline.stats.counts import MAX_COMMON_TEXTS, MIX_BUCKETS, CommonText, Profile, pack_mix
from pipeline.stats.mojibake import has_mojibake
from pipeline.stats.sources import to_parquet
from pipeline.stats.tally import Tally
from pipeline.tokenizer.framing import Framed

_SAMPLED_DOCUMENTS = 64
# Every sampled document gives the mix this many tokens. So one long document cannot decide a file's mix.
_SAMPLED_TOKENS = 128
# Markup and doubled spaces are looked for in this many bytes at the start of a document.
_HEAD_BYTES = 1024
# A document has doubled spaces if it has a pair for every so many bytes. Two spaces after each sentence are fewer.
_BYTES_PER_DOUBLED_SPACE = 25
# Multiples of this number, modulo 1, spread evenly and have no period that a file's layout could share.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_SAMPLE_FRACTIONS = np.sort(np.arange(_SAMPLED_DOCUMENTS) * _GOLDEN_RATIO % 1)
_TOKEN_FRACTIONS = (np.arange(_SAMPLED_TOKENS) + 0.5) / _SAMPLED_TOKENS


def count_profiles(tally: Tally, batch: Batch, framed: Framed, text_hashes: Ints) -> None:
    """Add a batch to the profiles of its files. `text_hashes` has the hash of each row's first text."""
    columns = [Ragged.of(column) for column in batch.texts]
    # The rows that start a document, and for each file the range of those that are its own.
    documents = np.flatnonzero(~batch.is_continuation)
    runs = batch.source_runs()
    borders = np.searchsorted(documents, [*(run.start for run in runs), len(batch)])

    sample = _sample(documents, borders)
    sampled_texts = Ragged.side_by_side([_rows_of(column, sample.values) for column in columns])
    heads = _heads(sampled_texts)
    markup = _sums(_has_markup(heads), sample.offsets)
    doubled_spaces = _sums(_has_doubled_spaces(heads), sample.offsets)
    mixes = _mixes(framed.ids, sample)

    is_mojibake = np.zeros(len(batch), bool)
    if has_mojibake(sampled_texts).any():
        for column in columns:
            is_mojibake |= has_mojibake(column)
    mojibake = _sums(is_mojibake[documents], borders)
    # Pairs that share only their first text, such as the answers to one question, are no copies.
    for text_column in batch.texts[1:]:
        text_hashes = arrays.scramble(text_hashes) ^ arrays.row_hashes(text_column, 0)

    for index, run in enumerate(runs):
        rows = documents[borders[index] : borders[index + 1]]
        profile = Profile(
            sampled=min(len(rows), _SAMPLED_DOCUMENTS),
            markup=markup[index],
            doubled_spaces=doubled_spaces[index],
            mix=pack_mix(mixes[index]),
        )
        if mojibake[index]:
            profile.mojibake = mojibake[index]
            _, profile.mojibake_row = batch.source_and_row(int(rows[is_mojibake[rows]][0]))
            # No document is to count as damaged twice.
            rows = rows[~is_mojibake[rows]]
        profile.common_texts = _common_texts(batch, rows, text_hashes)
        tally.add_profile(run.source, profile)


def _sample(documents: Ints, borders: Ints) -> Ragged:
    """Return the rows of each file's sampled documents. Those are all of them, if the file has few.

    File `i` has the rows `documents[borders[i] : borders[i + 1]]`.
    """
    # Most batches are of one file, so that case has a quicker way to the same result.
    is_one_file = len(borders) == 2
    if is_one_file and len(documents) > _SAMPLED_DOCUMENTS:
        positions = (_SAMPLE_FRACTIONS * len(documents)).astype(np.int64)
        return Ragged(documents[positions], np.array([0, _SAMPLED_DOCUMENTS]))
    available = np.diff(borders)
    sizes = np.minimum(available, _SAMPLED_DOCUMENTS)
    # These arrays have an entry for each sampled document. Samples of the sizes 2 and 3 have the ranks 0, 1, 0, 1, 2.
    ranks = arrays.ranks(sizes)
    available_for_each = np.repeat(available, sizes)
    spread = (_SAMPLE_FRACTIONS[ranks] * available_for_each).astype(np.int64)
    positions = np.where(available_for_each > _SAMPLED_DOCUMENTS, spread, ranks)
    return Ragged(documents[np.repeat(borders[:-1], sizes) + positions], arrays.offsets_of(sizes))


def _sums(marks: Mask, borders: Ints) -> list[int]:
    """Count the marks between each border and the next."""
    return [int(np.count_nonzero(marks[start:end])) for start, end in pairwise(borders.tolist())]


def _rows_of(texts: Ragged, rows: Ints) -> Ragged:
    return _copy_ranges(texts.values, texts.offsets[rows], texts.offsets[rows + 1])


def _heads(texts: Ragged) -> Ragged:
    starts = texts.offsets[:-1]
    return _copy_ranges(texts.values, starts, np.minimum(texts.offsets[1:], starts + _HEAD_BYTES))


def _copy_ranges(utf8: Ints, starts: Ints, ends: Ints) -> Ragged:
    """Return a row for each range of bytes. For the few rows of a sample, this is quicker than `Ragged.take`."""
    view = utf8.data
    joined = b"".join([view[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)])
    return Ragged(np.frombuffer(joined, np.uint8), arrays.offsets_of(ends - starts))


def _has_markup(texts: Ragged) -> Mask:
    """Mark the texts that have the start of a tag: `<`, and then a letter or a slash."""
    brackets = np.flatnonzero(texts.values[:-1] == ord("<"))
    following = texts.values[brackets + 1]
    in_lower_case = following | 0x20  # In ASCII, this bit is all that tells `a` from `A`.
    starts_tag = (following == ord("/")) | ((in_lower_case >= ord("a")) & (in_lower_case <= ord("z")))
    return np.bincount(texts.owners(brackets[starts_tag]), minlength=len(texts)) > 0


def _has_doubled_spaces(texts: Ragged) -> Mask:
    """Mark the texts in which many words are followed by two spaces. An indent does not count."""
    is_space = texts.values == ord(" ")
    pairs = np.flatnonzero((texts.values[:-2] > ord(" ")) & is_space[1:-1] & is_space[2:])
    return np.bincount(texts.owners(pairs), minlength=len(texts)) * _BYTES_PER_DOUBLED_SPACE > texts.lengths


def _mixes(ids: Ragged, sample: Ragged) -> Ints:
    """Return for each file how many of its sampled tokens fall into each bucket.

    The *mix* is a coarse histogram of a file's tokens, small enough to store for every file. A token's bucket is its id
    modulo `MIX_BUCKETS`.
    """
    starts = ids.offsets[sample.values]
    lengths = ids.offsets[sample.values + 1] - starts
    has_tokens = lengths > 0
    files = np.repeat(np.arange(len(sample)), sample.lengths)[has_tokens]
    offsets = starts[has_tokens, None] + (lengths[has_tokens, None] * _TOKEN_FRACTIONS).astype(np.int64)
    # Number the cells of a table of files by buckets, so that one `bincount` fills all of it.
    cells = files[:, None] * MIX_BUCKETS + ids.values[offsets] % MIX_BUCKETS
    return np.bincount(cells.ravel(), minlength=len(sample) * MIX_BUCKETS).reshape(-1, MIX_BUCKETS)


def _common_texts(batch: Batch, rows: Ints, text_hashes: Ints) -> dict[int, CommonText]:
    """Return the texts that occur most often in these rows, by their hashes."""
    hashes = text_hashes[rows]
    if len(rows) == 1:  # Many corpora have a file for each document, so this must be quick.
        most_common = [(hashes[0], 1, rows[0])]
    else:
        ordered = np.sort(hashes)
        starts = np.flatnonzero(arrays.changes(ordered))
        counts = np.diff(starts, append=len(ordered))
        most_common = []
        for _ in range(min(MAX_COMMON_TEXTS, len(starts))):
            best = counts.argmax()
            text_hash = ordered[starts[best]]
            most_common.append((text_hash, int(counts[best]), rows[(hashes == text_hash).argmax()]))
            counts[best] = 0
    return {
        int(text_hash): CommonText(count, int(batch.sizes[row]), batch.source_and_row(row)[1])
        for text_hash, count, row in most_common
    }


def write_profiles(profiles: dict[str, Profile]) -> bytes:
    """Return the content of profiles.parquet. Each profile is one value, in MessagePack."""
    names = sorted(profiles)
    encoded = Ragged.from_bytes([msgspec.msgpack.encode(profiles[name]) for name in names])
    return to_parquet({"source": arrays.strings(names), "profile": encoded.as_binary()})


def read_profiles(data: bytes) -> dict[str, Profile]:
    """Parse the content of profiles.parquet."""
    import pyarrow.parquet as pq  # imported late, to keep start-up quick

    table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    profiles = map(msgspec.msgpack.Decoder(Profile).decode, table["profile"].to_pylist())
    return dict(zip(table["source"].to_pylist(), profiles, strict=True))
