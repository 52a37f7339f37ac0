"""Find the documents of a snapshot by id, place, substring or token."""

import difflib
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.config import ShowConfig
from pipeline.errors import ConfigError
from pipeline.jobs.scan import Scanner, part_items
from pipeline.output.columns import IDS
from pipeline.output.snapshot import SOURCES, Snapshot
from pipeline.progress import log
from pipeline.showing.shown import Decoder, Document
from pipeline.stats.sources import read_sources
from pipeline.storage.parts import Part
from pipeline.tokenizer.engines.reference import TokenizersEngine
from pipeline.tokenizer.token_text import TokenText

_GROWTH = 8


@dataclass(frozen=True)
class Search:
    """A document must meet every key that is set."""

    snapshot: Snapshot
    decoder: Decoder
    options: ShowConfig

    def documents(self, scanner: Scanner) -> list[Document]:
        """The first matches. It looks at ever more parts at a time, so that it ends soon where they come soon."""
        items = part_items(self._parts())
        look = partial(self._matches, self._token())
        if self.options.text is not None:
            _ = self._wanted_bytes, self._pattern, self._non_space_bytes  # once, and not in each worker
        found: list[Document] = []
        size = 1
        while items and len(found) < self.options.limit:
            found += chain(*scanner.map("searching", items[:size], look, list[Document], repr(self.options)))
            items = items[size:]
            size *= _GROWTH if scanner.is_here else len(items)
        return found[: self.options.limit]

    def _matches(self, token: int | None, part: Part) -> list[Document]:
        found = []
        for rows in self.snapshot.batches(parts=[part]):
            ids = Ragged.of(rows[IDS])
            for place in self._candidates(rows, ids, token).tolist():
                if self.options.text is None or self._pattern.search(self.decoder.text(ids[place])):
                    found.append(Document.of_row(rows.slice(place, 1).to_pylist()[0], self.snapshot.manifest))
                    if len(found) == self.options.limit:
                        return found
        return found

    def _candidates(self, rows: pa.RecordBatch, ids: Ragged, token: int | None) -> Ints:
        options = self.options
        chosen = np.arange(len(rows))
        for column, value in (("id", options.id), ("source", options.source)):
            if value is not None:
                chosen = np.intersect1d(chosen, _true(pc.equal(rows[column], arrays.strings([value])[0])))
        if options.row is not None:
            chosen = chosen[arrays.view(rows["row"])[chosen] == options.row]
        if token is not None:
            chosen = np.intersect1d(chosen, ids.owners(np.flatnonzero(ids.values == token)))
        if options.text is not None and len(chosen):
            spelled = ids.take(chosen).spell(self._non_space_bytes).as_binary()
            chosen = chosen[_true(pc.match_substring(spelled, self._wanted_bytes))]
        return chosen

    def _parts(self) -> list[Part]:
        """Rows are in the order of the shards, so the counts of their documents say which parts have a source."""
        manifest = self.snapshot.manifest
        source = self.options.source
        row = self.options.row
        if source is None:
            return manifest.parts
        counts = {file.source: file for file in read_sources(self.snapshot.read(SOURCES))}
        if source in counts and manifest.rows != manifest.documents:
            return manifest.parts
        if source not in counts:
            near = [name for name in counts if name.endswith(f"/{source}") or source.endswith(f"/{name}")]
            near = near or difflib.get_close_matches(source, list(counts)[:10_000], n=1, cutoff=0)
            raise ConfigError(
                f"{self.snapshot.storage.root} has no source {source}.",
                f"A source is a file's path below the corpus's folder, such as {''.join(near[:1]) or 'a.jsonl'}.",
            )
        shards = Counter(dict.fromkeys((shard.path for shard in manifest.sources), 0))
        for name, file in counts.items():
            shards[_shard_of(name, shards)] += file.documents
        shard = _shard_of(source, shards)
        own = counts[source]
        start = sum(list(shards.values())[: list(shards).index(shard)])
        end = start + shards[shard]
        if row is not None and shard == source:
            start, end = start + max(0, row - own.empty - own.rejected), min(end, start + row + 1)
        borders = arrays.offsets_of([part.rows for part in manifest.parts])
        return [part for n, part in enumerate(manifest.parts) if borders[n] < end and start < borders[n + 1]]

    def _token(self) -> int | None:
        """A number is an id. Anything else is an entry of the vocabulary, or the text of one."""
        given = self.options.token
        spec = self.decoder.spec
        if given is None:
            return None
        if re.fullmatch("[0-9]{1,18}", given):
            ids = [int(given)] if int(given) < spec.size else []
        else:
            texts = (id for entry, id in spec.vocab.items() if TokenText.of_spec(spec).of(entry) == given)
            ids = [spec.vocab[given]] if given in spec.vocab else sorted(texts)[-1:]  # byte tokens come first
        if not ids:
            raise ConfigError(
                f"show.token={given!r} is no token of {self.snapshot.storage.root}.",
                f"Give an id below {spec.size:,} or the text of one token. For any other text, use show.text.",
            )
        log.info("looking for the id %d, which is %r", ids[0], spec.compiled.id_to_token(ids[0]))
        return ids[0]

    @cached_property
    def _non_space_bytes(self) -> Ragged:
        """Each token's bytes without whitespace. Only a document that has the text's ink is decoded."""
        return Ragged.from_bytes(list(TokenText.of_spec(self.decoder.spec).non_space_bytes(self.snapshot.vocabulary())))

    @cached_property
    def _wanted(self) -> Ragged:
        """The text goes through the tokenizer, so that what that changes, such as letter case, is changed here too."""
        spec = self.decoder.spec
        text = self.options.text or ""
        mode = str(self.snapshot.manifest.recipe.entries["encode.special_tokens"])
        ids = TokenizersEngine.of_spec(spec, "match" if self.snapshot.manifest.is_chat else mode).encode(
            arrays.strings([text])
        )
        if (unk := TokenText.of_spec(spec).unk_id()) is not None and unk in ids.values:
            raise ConfigError(
                f"The tokenizer cannot spell all of show.text={text!r}, so no row has that text.",
                f"Leave out the rare characters, or find what has become unk with show.token={unk}.",
            )
        return ids

    @cached_property
    def _wanted_bytes(self) -> bytes:
        return self._wanted.spell(self._non_space_bytes).values.tobytes()

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """The text as given or as it decodes. One space between two words stands for any, as in a wrapped line."""
        decoded = self.decoder.spec.compiled.decode(self._wanted.values.tolist(), skip_special_tokens=False)
        texts = [self.options.text or "", *([decoded] if decoded.strip() else [])]
        return re.compile("|".join(r"\s+".join(map(re.escape, re.split(r"(?<=\S) (?=\S)", text))) for text in texts))


def _true(mask: pa.Array) -> Ints:
    return arrays.view(pc.indices_nonzero(mask)).astype(np.int64)


def _shard_of(source: str, shards: Counter[str]) -> str:
    """The file itself, or the archive that it is a member of."""
    while source not in shards and "/" in source:
        source = source.rpartition("/")[0]
    return source
