"""Keep held-out documents out of training: with all their copies, and in every later result of the folder.

The folder remembers the keys of what it has held out. They are few beside the corpus, so each task has them all.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask
from pipeline.config import SelectConfig
from pipeline.errors import RefusedError
from pipeline.jobs.runner import Phase, Task
from pipeline.jobs.work import Range, TaskReceipt, Work, WorkPhase
from pipeline.output.derived import DerivedManifest
from pipeline.selection.sources import DocumentRange, Sources
from pipeline.selection.split import NO_KEY, id_keys, position_keys
from pipeline.selection.statuses import FilterCounts, Recount, Status, decisions_of
from pipeline.storage.parts import Part, read_part
from pipeline.storage.storage import Storage

_NAME = "held-out-"
_CONSENT = "To train on them all the same, add select.forget_held_out=true, or use another folder."
_NO_KEYS = np.zeros(0, np.uint64)
Counting = Generator[Phase[Any], None, list[FilterCounts]]


def memory_name(file: Part) -> str:
    return f"{_NAME}{file.checksum[-16:]}-0.keys"


@dataclass(frozen=True)
class Memory:
    """What a folder's present result says of its split. One without a `file` has only the `index` of its pieces."""

    options: SelectConfig
    recipes: frozenset[str] = frozenset()
    file: Part | None = None
    index: tuple[Part, ...] = ()

    @classmethod
    def of(cls, before: DerivedManifest[Any] | None, options: SelectConfig) -> "Memory":
        if before is None or options.forget_held_out:
            return cls(SelectConfig())
        settings = before.settings | before.settings.get("select", {})
        split = {key: settings[key] for key in ("validation_fraction", "split_seed", "split_by") if key in settings}
        file = next((before.part(name) for name in before.files if name.startswith(_NAME)), None)
        index = tuple(before.part(name) for name in before.files if name.startswith("index/validation") and not file)
        return cls(
            SelectConfig(**split), frozenset(origin.recipe for origin in before.sources if origin.recipe), file, index
        )

    def read(self, storage: Storage) -> tuple[Ints, Ints]:
        """All keys, sorted, and those of the present result's documents that are known by their content alone."""
        remedy = f"Restore it: it says what the folder has held out. {_CONSENT}"
        if self.file:
            rows = pa.concat_batches(list(read_part(storage, self.file, remedy)))
            keys = arrays.view(rows["key"])
            return keys, keys[arrays.view(rows["is_only_key"]) > 0]
        pieces = (rows for part in self.index for rows in read_part(storage, part, remedy))
        return _sorted([keys for rows in pieces for keys in (id_keys(rows)["place"], position_keys(rows))]), _NO_KEYS

    def change_to(self, new: SelectConfig) -> str | None:
        """How these keys would give up documents that the earlier ones held out, if they would."""
        old = self.options
        if not old.validation_fraction:
            return None
        if new.validation_fraction < old.validation_fraction:
            return f"select.validation_fraction was {old.validation_fraction:g}"
        if (new.split_seed, new.split_by) != (old.split_seed, old.split_by):
            return f"select.split_seed was {old.split_seed}, and select.split_by was {old.split_by}"
        return None


class _Held(Recount, frozen=True, kw_only=True):
    """Only the memory holds out so many documents."""

    remembered: int


@dataclass(frozen=True)
class HeldOut:
    """`drawn` has the statuses that each document's own content gave it, and its keys."""

    work: Work
    sources: Sources
    options: SelectConfig
    memory: Memory
    drawn: list[FilterCounts]

    def phases(
        self, deduplicate: Callable[[list[FilterCounts]], Counting]
    ) -> Generator[Phase[Any], None, tuple[list[FilterCounts], Part | None]]:
        """The final statuses, and the folder's new memory."""
        spans = self.sources.spans
        change = self.memory.change_to(self.options)
        keys = yield from self._gather("held-out keys", self._drawn_keys)
        held = yield from WorkPhase(self.work, "holding out", spans, partial(self._hold, keys), _Held).run()
        is_moved = any(receipt.remembered for receipt in held) or (change and not self.memory.file)
        if is_moved and (change or not self.options.validation_fraction):
            raise self._refusal(change or "it has held them out before")
        counts = before = Recount.of_all(held).counts
        keepers = None
        if self.options.dedup_mode != "off":
            counts = yield from deduplicate(before)
            keepers = yield from self._gather("held-out copies", partial(self._keepers, before, counts))
            phase = WorkPhase(
                self.work, "holding out keepers", spans, partial(self._hold_keepers, counts, keepers), Recount
            )
            counts = Recount.of_all((yield from phase.run())).counts
        is_held = partial(self._is_in_held_set, before, counts, keepers)
        names = yield from self._gather("held-out names", partial(self._held_names, is_held))
        listing = partial(self._held_keys, is_held, names)
        found = yield from WorkPhase(self.work, "remembering", spans, listing, TaskReceipt).run()
        task = partial(self._remember, found)
        (receipt,) = yield from WorkPhase(self.work, "remembering all", [Range("the keys", 1)], task, TaskReceipt).run()
        return counts, next(iter(receipt.files), None)

    def _refusal(self, cause: str) -> RefusedError:
        return RefusedError(
            f"Documents that {self.work.storage.root} has held out would move into train: {cause}.", _CONSENT
        )

    def _keys(self, span: DocumentRange) -> dict[str, Ints]:
        rows = pa.concat_batches([self.work.read_whole(self.drawn[group.number].files[1]) for group in span.groups])
        return {name: arrays.view(rows[name]) for name in rows.schema.names}

    def _is_held(self, span: DocumentRange, counts: list[FilterCounts]) -> Mask:
        is_held: Mask = decisions_of(span, self.work, counts).statuses == Status.VALIDATION
        return is_held

    def _read(self, files: list[Part], column: str = "key") -> Ints:
        return _sorted([arrays.view(self.work.read_whole(file)[column]) for file in files])

    def _gather(self, title: str, keys_of: Callable[[DocumentRange], Ints]) -> Generator[Phase[Any], None, Part]:
        """One sorted file with the keys of all documents."""
        found = yield from WorkPhase(
            self.work, title, self.sources.spans, partial(self._list, keys_of), TaskReceipt
        ).run()
        if len(found) > 1:
            task = partial(self._list, partial(self._merge, [receipt.files[0] for receipt in found]))
            found = yield from WorkPhase(self.work, f"all {title}", [Range("the keys", 1)], task, TaskReceipt).run()
        return found[0].files[0]

    def _list(self, keys_of: Callable[[Any], Ints], task: Task, stem: str) -> TaskReceipt:
        return TaskReceipt(files=[self.work.write_numbers(stem, key=_sorted([keys_of(task)]))])

    def _merge(self, files: list[Part], task: Range) -> Ints:
        return self._read(files)

    def _drawn_keys(self, span: DocumentRange) -> Ints:
        return self._keys(span)["content"][self._is_held(span, self.drawn)]

    def _hold(self, drawn_keys: Part, span: DocumentRange, stem: str) -> _Held:
        """Exact copies of a drawn document are held out with it, and so is all that the folder remembers."""
        keys = self._keys(span)
        drawn = arrays.view(self.work.read_whole(drawn_keys)["key"])
        remembered, _ = self.memory.read(self.work.storage)
        decisions = decisions_of(span, self.work, self.drawn)
        statuses = decisions.statuses
        statuses[(statuses == Status.TRAIN) & arrays.is_among(keys["content"], drawn)] = Status.VALIDATION
        is_known = np.any([arrays.is_among(column, remembered) for column in keys.values()], axis=0)
        kept = np.flatnonzero((statuses == Status.TRAIN) & is_known)
        statuses[kept] = Status.VALIDATION
        recount = Recount.write(self.work, stem, span, decisions)
        return _Held(files=recount.files, counts=recount.counts, remembered=len(kept))

    def _keepers(self, before: list[FilterCounts], counts: list[FilterCounts], span: DocumentRange) -> Ints:
        """The numbers, from 1, of the documents that stayed, and are held out themselves or for a copy."""
        decisions = decisions_of(span, self.work, counts)
        numbers = np.where(decisions.are_copies, decisions.matches, np.arange(span.start, span.end))
        return (numbers[self._is_held(span, before)] + 1).astype(np.uint64)

    def _hold_keepers(self, counts: list[FilterCounts], keepers: Part, span: DocumentRange, stem: str) -> Recount:
        numbers = arrays.view(self.work.read_whole(keepers)["key"]).astype(np.int64) - 1
        decisions = decisions_of(span, self.work, counts)
        decisions.statuses[numbers[(numbers >= span.start) & (numbers < span.end)] - span.start] = Status.VALIDATION
        return Recount.write(self.work, stem, span, decisions)

    def _is_in_held_set(
        self, before: list[FilterCounts], counts: list[FilterCounts], keepers: Part | None, span: DocumentRange
    ) -> Mask:
        """A removed copy of a held-out document counts, or it would be trained on once that one is gone."""
        is_held = self._is_held(span, before) | self._is_held(span, counts)
        if keepers:
            decisions = decisions_of(span, self.work, counts)
            numbers = self._read([keepers]).astype(np.int64) - 1
            is_held |= decisions.are_copies & arrays.is_among(decisions.matches, numbers)
        return is_held

    def _held_names(self, is_held: Callable[[DocumentRange], Mask], span: DocumentRange) -> Ints:
        return _names(self._keys(span), is_held(span))

    def _held_keys(
        self, is_held: Callable[[DocumentRange], Mask], held_names: Part, span: DocumentRange, stem: str
    ) -> TaskReceipt:
        """The second file has the names of held-out documents that others have too."""
        keys = self._keys(span)
        own = is_held(span)
        others = _names(keys, ~own & decisions_of(span, self.work, self.drawn).stay)
        shared = others[arrays.is_among(others, self._read([held_names]))]
        keys = {name: column[own] for name, column in keys.items()}
        only = keys["content"] * (keys["id"] == NO_KEY)
        files = [self.work.write_numbers(stem, only=only, **keys), self.work.write_numbers(stem, key=shared)]
        return TaskReceipt(files=files)

    def _remember(self, found: list[TaskReceipt], task: Range, stem: str) -> TaskReceipt:
        """An id that a document in train has too, as row numbers do, counts only with its file, or its source too."""
        files = [receipt.files[0] for receipt in found]
        contents = self._read(files, "content")
        old, only_keys = self.memory.read(self.work.storage)
        has_new_recipe = not self.memory.recipes <= {source.origin.recipe for source in self.sources.inputs}
        is_unknown = not self.memory.file and self.memory.options.validation_fraction
        if has_new_recipe and (is_unknown or not arrays.is_among(only_keys, contents).all()):
            raise self._refusal("the tokenizer or recipe has changed, and they have no ids to be known by")
        shared = self._read([receipt.files[1] for receipt in found])
        names = [np.setdiff1d(self._read(files, name), shared) for name in ("id", "place")]
        keys = _sorted([old, contents, *names, self._read(files, "member")])
        is_only_key = arrays.is_among(keys, self._read(files, "only")).astype(np.uint8)
        return TaskReceipt(files=[self.work.write_numbers(stem, key=keys, is_only_key=is_only_key)])


def _names(keys: dict[str, Ints], chosen: Mask) -> Ints:
    return np.concatenate([keys["id"][chosen], keys["place"][chosen]])


def _sorted(pieces: list[Ints]) -> Ints:
    keys = np.sort(np.concatenate([_NO_KEYS, *pieces]))
    distinct: Ints = keys[arrays.changes(keys) & (keys != NO_KEY)]
    return distinct
