"""Read the items of all test sets once, into files of the job's work folder.

The index is built from those, and results and reports take the items' names and texts from them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import msgspec

from pipeline import arrays
from pipeline.arrays import Ints, Ragged, in_groups
from pipeline.execution.work import TaskReceipt, Work
from pipeline.read.items import Item, read_items
from pipeline.read.shard import Identity, Shard, check_unchanged
from pipeline.storage.parts import Part

# Items are handled in batches of about this many characters. Each item counts for a few more than it has, so that
# tiny ones do not make a huge batch.
_BATCH_CHARACTERS = 1 << 20
_ITEM_OVERHEAD = 64


class _FileCounts(msgspec.Struct):
    name: str
    items: int = 0
    strings: int = 0


class _CatalogFiles(TaskReceipt, frozen=True, kw_only=True):
    # These two have a row for each item: its name, and the whole `Item` as MessagePack.
    names: Part
    items: Part
    counts: list[_FileCounts]


@dataclass(frozen=True)
class Catalog:
    """All items, numbered through the files in order."""

    work: Work
    files: _CatalogFiles

    @classmethod
    def read(cls, work: Work, test_sets: dict[Shard, Identity], fields: list[str]) -> Self:
        """Run the phase that reads the test sets."""
        return cls(work, work.run_one("reading benchmarks", partial(_write, work, test_sets, fields), _CatalogFiles))

    def batches(self) -> Iterator[list[Item]]:
        decode = msgspec.msgpack.Decoder(Item).decode
        for batch in self.work.read(self.files.items):
            yield list(map(decode, batch["item"].to_pylist()))

    def item(self, number: int) -> Item:
        return msgspec.msgpack.decode(self.work.read_whole(self.files.items)["item"][number].as_py(), type=Item)

    def names(self, numbers: Ints) -> list[str | None]:
        return list(arrays.take(self.work.read_whole(self.files.names)["name"], numbers).to_pylist())


def _write(work: Work, test_sets: dict[Shard, Identity], fields: list[str], prefix: str) -> _CatalogFiles:
    counts: dict[str, _FileCounts] = {}
    names_writer = work.writer(prefix)
    items_writer = work.writer(prefix)
    for items in in_groups(read_items(list(test_sets), fields), _size_of, _BATCH_CHARACTERS):
        for item in items:
            if item.file not in counts:
                counts[item.file] = _FileCounts(item.file)
            counts[item.file].items += 1
            counts[item.file].strings += len(item.strings)
        names_writer.add(arrays.record_batch({"name": arrays.strings([item.name for item in items])}))
        items_writer.add(arrays.record_batch({"item": Ragged.from_bytes(list(map(_encode, items))).as_binary()}))
    # The fingerprint and the names of signatures have the files' digests, so what was read must be what was hashed.
    check_unchanged(test_sets)
    (names_file,) = names_writer.finish()
    (items_file,) = items_writer.finish()
    return _CatalogFiles(names=names_file, items=items_file, counts=list(counts.values()))


def _size_of(item: Item) -> int:
    return _ITEM_OVERHEAD + sum(map(len, item.strings))


def _encode(item: Item) -> bytes:
    try:
        return msgspec.msgpack.encode(item)
    except UnicodeEncodeError:  # JSON can hold a lone surrogate. `arrays.strings` writes it as its escape.
        file, name = arrays.strings([item.file, item.name]).to_pylist()
        strings, keys = (arrays.strings(texts).to_pylist() for texts in (item.strings, item.keys))
        return msgspec.msgpack.encode(Item(file, name, strings, keys))
