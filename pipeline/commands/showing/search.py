"""Find the documents of a snapshot for `tokenmill show`: by id, by file and row, by a text or by a token.

An output has no index, so a search reads its parts. Three things keep that short:

1. If a source file is given, only the parts that can hold its rows are read.
2. The parts are read in rounds that grow, so that a search ends early if its matches come early.
3. An output stores ids and not text, and decoding is slow. So a text is first looked for in the tokens' bytes with all
   whitespace removed, which takes one lookup for a whole batch. Only the documents that pass are decoded and matched.
"""

import difflib
import re
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.commands.showing.shown import Decoder, Document
from pipeline.config import ShowConfig
from pipeline.errors import ConfigError
from pipeline.execution.scan import Scanner, part_items
from pipeline.output.columns import IDS
from pipeline.output.receipts import owner_of, read_receipts, receipt_path
from pipeline.output.snapshot import SOURCES, Snapshot
from pipeline.progress import log
from pipeline.stats.sources import read_sources
from pipeline.storage.parts import Part
from pipeline.tokenizer.engines.reference import TokenizersEngine
from pipeline.tokenizer.token_text import TokenText

# Each round reads this many times as many parts as the round before.
_ROUND_GROWTH = 8
# A mistyped source is compared with at most this many names, since that is slow.
_MAX_NAMES_COMPARED = 10_000


@dataclass(frozen=True)
class Search:
    """One search of a snapshot. A document must meet every `show.*` key that is set."""

    snapshot: Snapshot
    decoder: Decoder
    options: ShowConfig

    def documents(self, scanner: Scanner) -> list[Document]:
        """Return the first `show.limit` matches, in the order of the snapshot's rows."""
        remaining = part_items(self._parts_to_read())
        search_part = partial(self._search_part, self._wanted_token_id())
        if self.options.text is not None:
            # Compute these here, so that the workers inherit them and a bad text is reported once.
            _ = self._wanted_bytes, self._wanted_pattern, self._non_space_bytes

        found: list[Document] = []
        round_size = 1
        while remaining and len(found) < self.options.limit:
            this_round = remaining[:round_size]
            remaining = remaining[round_size:]
            for matches in scanner.map("searching", this_round, search_part, list[Document], repr(self.options)):
                found += matches
            # On a cluster every round waits in a queue, so the second one takes all the rest.
            round_size *= _ROUND_GROWTH if scanner.is_here else len(remaining)
        return found[: self.options.limit]

    def _search_part(self, token_id: int | None, part: Part) -> list[Document]:
        found = []
        for rows in self.snapshot.batches(parts=[part]):
            ids = Ragged.of(rows[IDS])
            for index in self._candidates(rows, ids, token_id).tolist():
                if self.options.text is not None and not self._wanted_pattern.search(self.decoder.text(ids[index])):
                    continue
                (row,) = rows.slice(index, 1).to_pylist()
                found.append(Document.of_row(row, self.decoder.reader))
                if len(found) == self.options.limit:
                    return found
        return found

    def _candidates(self, rows: pa.RecordBatch, ids: Ragged, token_id: int | None) -> Ints:
        """Return the indices of the rows that meet every key. For `show.text`, whitespace is not compared yet."""
        options = self.options
        chosen = np.arange(len(rows))
        for column, value in (("id", options.id), ("source", options.source)):
            if value is not None:
                is_equal = pc.equal(rows[column], arrays.strings([value])[0])
                chosen = np.intersect1d(chosen, _true_indices(is_equal))
        if options.row is not None:
            chosen = chosen[arrays.view(rows["row"])[chosen] == options.row]
        if token_id is not None:
            with_token = ids.owners(np.flatnonzero(ids.values == token_id))
            chosen = np.intersect1d(chosen, with_token)
        if options.text is not None and len(chosen):
            without_spaces = ids.take(chosen).decode(self._non_space_bytes).as_binary()
            chosen = chosen[_true_indices(pc.match_substring(without_spaces, self._wanted_bytes))]
        return chosen

    def _parts_to_read(self) -> list[Part]:
        if self.options.unit is not None:
            return self._parts_of_unit(self.options.unit)
        if self.options.source is not None:
            return self._parts_of_source(self.options.source)
        return self.snapshot.manifest.parts

    def _parts_of_source(self, source: str) -> list[Part]:
        """Return the parts that can hold this source and, with `show.row`, the record at that position in it.

        A snapshot's rows are in the order of the corpus's files, and its statistics count each file's documents. Adding
        those up gives the range of rows that a file has.
        """
        manifest = self.snapshot.manifest
        counts = {file.source: file for file in read_sources(self.snapshot.read(SOURCES))}
        if source not in counts:
            raise self._unknown_source_error(source, list(counts))
        if manifest.rows != manifest.documents:
            # Some documents have several rows, so the counts do not give row numbers.
            return manifest.parts

        # A shard is a file of the corpus. It is one source, or an archive of several.
        documents_of_shard = {shard.path: 0 for shard in manifest.sources}
        for name, file in counts.items():
            shard = _shard_of(name, documents_of_shard)
            documents_of_shard[shard] = documents_of_shard.get(shard, 0) + file.documents
        shard = _shard_of(source, documents_of_shard)
        shards_before = list(documents_of_shard).index(shard)
        start = sum(list(documents_of_shard.values())[:shards_before])
        end = start + documents_of_shard[shard]

        record = self.options.row
        if record is not None and shard == source:
            # The file's empty and rejected records have no row, and any number of them may come before this one.
            without_row = counts[source].empty + counts[source].rejected
            end = min(end, start + record + 1)
            start += max(0, record - without_row)
        offsets = arrays.offsets_of([part.rows for part in manifest.parts])
        return [part for n, part in enumerate(manifest.parts) if offsets[n] < end and start < offsets[n + 1]]

    def _parts_of_unit(self, unit: str) -> list[Part]:
        """Return the parts that one unit of work has written, even if a gate kept them from being published."""
        storage = self.snapshot.storage
        # The user's text becomes part of a path, so it must have the form of a unit's id.
        is_unit_id = owner_of(receipt_path(unit)) is not None
        if is_unit_id:
            for _, receipt in read_receipts(storage, [unit]):
                if receipt:
                    return receipt.parts
        raise ConfigError(
            f"{storage.root} has no unit {unit}.",
            "Copy the id from the message of a failed gate. Once a later run has published, `gc` may delete the unit.",
        )

    def _unknown_source_error(self, source: str, names: list[str]) -> ConfigError:
        # Most often the path has too many folders in front, or too few.
        similar = [name for name in names if name.endswith(f"/{source}") or source.endswith(f"/{name}")]
        similar = similar or difflib.get_close_matches(source, names[:_MAX_NAMES_COMPARED], n=1, cutoff=0)
        example = similar[0] if similar else "a.jsonl"
        return ConfigError(
            f"{self.snapshot.storage.root} has no source {source}.",
            f"A source is a file's path below the corpus's folder, such as {example}.",
        )

    def _wanted_token_id(self) -> int | None:
        """Return the id that `show.token` means. It can be an id, an entry of the vocabulary, or an entry's text."""
        given = self.options.token
        if given is None:
            return None
        spec = self.decoder.spec
        token_id: int | None
        if re.fullmatch("[0-9]{1,18}", given):
            token_id = int(given) if int(given) < spec.size else None
        elif given in spec.vocab:
            token_id = spec.vocab[given]
        else:
            # The entry "Ġthe" has the text " the". If a byte-fallback token has the same text, its id is the lower.
            token_text = TokenText.of_spec(spec)
            token_id = max((id for entry, id in spec.vocab.items() if token_text.of(entry) == given), default=None)
        if token_id is None:
            raise ConfigError(
                f"show.token={given!r} is no token of {self.snapshot.storage.root}.",
                f"Give an id below {spec.size:,} or the text of one token. For any other text, use show.text.",
            )
        log.info("looking for the id %d, which is %r", token_id, spec.compiled.id_to_token(token_id))
        return token_id

    @cached_property
    def _wanted_ids(self) -> Ragged:
        """The ids of `show.text`. What the tokenizer changed in the documents, such as case, it changes here too."""
        spec = self.decoder.spec
        text = self.options.text or ""
        ids = TokenizersEngine.of_spec(spec, self.decoder.reader.search_mode).encode(arrays.strings([text]))
        unk_id = TokenText.of_spec(spec).unk_id()
        if unk_id is not None and unk_id in ids.values:
            raise ConfigError(
                f"The tokenizer cannot spell all of show.text={text!r}, so no row has that text.",
                f"Leave out the rare characters, or find what has become unk with show.token={unk_id}.",
            )
        return ids

    @cached_property
    def _wanted_bytes(self) -> bytes:
        """The bytes of `show.text` without whitespace."""
        return self._wanted_ids.decode(self._non_space_bytes).values.tobytes()

    @cached_property
    def _wanted_pattern(self) -> re.Pattern[str]:
        """Matches `show.text` as it was given, or as its ids decode."""
        texts = [self.options.text or ""]
        decoded = self.decoder.spec.compiled.decode(self._wanted_ids.values.tolist(), skip_special_tokens=False)
        if decoded.strip():
            texts.append(decoded)
        return re.compile("|".join(map(_with_any_spacing, texts)))

    @cached_property
    def _non_space_bytes(self) -> Ragged:
        """The bytes of each token without whitespace, by id."""
        token_text = TokenText.of_spec(self.decoder.spec)
        return Ragged.from_bytes(list(token_text.non_space_bytes(self.snapshot.vocabulary())))


def _with_any_spacing(text: str) -> str:
    """Return a pattern for the text in which one space between two words matches any whitespace, such as a line end."""
    words = re.split(r"(?<=\S) (?=\S)", text)
    return r"\s+".join(map(re.escape, words))


def _true_indices(mask: pa.Array) -> Ints:
    return arrays.view(pc.indices_nonzero(mask)).astype(np.int64)


def _shard_of(source: str, shards: Container[str]) -> str:
    """Return the file of the corpus that a source is in: "a.tar" for "a.tar/b.txt", and else the source itself."""
    while source not in shards and "/" in source:
        source = source.rpartition("/")[0]
    return source
