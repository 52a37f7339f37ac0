"""The record of every document that a pack or an export has ever held out for validation.

A model that is trained on today's pack may be compared with one that was validated on last month's. So a document that
was held out once must never reach train, even after it was edited, moved to another file or tokenized anew. Each result
therefore includes a file, `held-out-*.keys`, with the keys (hashes) by which those documents can be recognised. The
next result reads it, and writes it again with its own keys added. `held_out.py` has those steps.

A document that the hash split draws by its id needs no record, since it is drawn again. The record is for the others:
copies, documents without ids, and those that other settings drew. It has nothing to do with an output's ledger of
takedowns.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.config import SelectConfig
from pipeline.output.derived import DerivedManifest
from pipeline.read.identity import NO_KEY, id_in_file_keys, position_keys
from pipeline.selection.split import AUTO, TOKEN_IDS, HashSplit
from pipeline.storage.parts import Part, read_part
from pipeline.storage.storage import Storage

HOW_TO_FORGET = "To train on them all the same, add select.forget_held_out=true, or use another folder."
_FILE_PREFIX = "held-out-"
# With these values of `select.split_by`, each document is drawn by itself. No groups need to be kept together.
_BY_DOCUMENT = {AUTO, TOKEN_IDS, "id"}
_NO_KEYS = np.zeros(0, np.uint64)


class LedgerKeys(NamedTuple):
    """The keys in a ledger, sorted."""

    all: Ints
    # The content keys of the last result's validation documents that have no id. A new tokenizer would lose these.
    content_only: Ints


@dataclass(frozen=True)
class HoldoutLedger:
    """What a folder's current result says about its validation split."""

    split: HashSplit = field(default_factory=HashSplit)
    # The ids of the recipes that the sources were tokenized with.
    recipes: frozenset[str] = frozenset()
    file: Part | None = None
    # A pack from before there were ledgers has no `file`. Its index names its validation documents instead.
    validation_index: tuple[Part, ...] = ()

    @classmethod
    def of(cls, result: DerivedManifest[Any] | None, options: SelectConfig) -> "HoldoutLedger":
        """Return the ledger of a folder's result. It is empty if there is none, or if the user wants to forget it."""
        if result is None or options.forget_held_out:
            return cls()
        settings = result.settings | result.settings.get("select", {})  # The first release had them at the top.
        split = HashSplit(
            settings.get("validation_fraction", 0.0), settings.get("split_seed", 0), settings.get("split_by", TOKEN_IDS)
        )
        recipes = frozenset(origin.recipe for origin in result.sources if origin.recipe)
        for name in result.files:
            if name.startswith(_FILE_PREFIX):
                return cls(split, recipes, file=result.part(name))
        index = tuple(result.part(name) for name in result.files if name.startswith("index/validation"))
        return cls(split, recipes, validation_index=index)

    @property
    def holds_anything_out(self) -> bool:
        return bool(self.split.fraction or self.file)

    @property
    def unrecorded_split(self) -> HashSplit | None:
        """The split of a result from before there were ledgers. It is drawn once more, to get into the first ledger."""
        return self.split if self.split.fraction and not self.file and self.split.by == TOKEN_IDS else None

    def read(self, storage: Storage) -> LedgerKeys:
        remedy = f"Restore it: it says what the folder has held out. {HOW_TO_FORGET}"
        if self.file:
            rows = pa.concat_batches(list(read_part(storage, self.file, remedy)))
            keys = arrays.view(rows["key"])
            return LedgerKeys(keys, content_only=keys[arrays.view(rows["is_only_key"]) > 0])
        found = []
        for part in self.validation_index:
            for rows in read_part(storage, part, remedy):
                found += [id_in_file_keys(rows), position_keys(rows)]
        return LedgerKeys(sorted_keys(found), content_only=_NO_KEYS)

    def conflict_with(self, new: HashSplit) -> str | None:
        """Name the old setting, if the new ones ask for a split without some of the documents that it drew.

        A larger fraction draws a superset, and so is no conflict. Nor is going from tokens to ids or back, which asks
        for no other kind of split: the ledger's documents then stay held out beside the new ones.
        """
        old = self.split
        if not old.fraction:
            return None
        if new.fraction < old.fraction:
            return f"select.validation_fraction was {old.fraction:g}"
        if new.seed != old.seed:
            return f"select.split_seed was {old.seed}"
        if new.by != old.by and not {new.by, old.by} <= _BY_DOCUMENT:
            return f"select.split_by was {old.by}"
        return None


def ledger_file_name(file: Part) -> str:
    """Return the name under which a result publishes this ledger."""
    return f"{_FILE_PREFIX}{file.checksum[-16:]}-0.keys"


def sorted_keys(pieces: list[Ints]) -> Ints:
    """Return the distinct keys in these arrays, sorted, and without `NO_KEY`."""
    keys = np.sort(np.concatenate([_NO_KEYS, *pieces]))
    distinct: Ints = keys[arrays.changes(keys) & (keys != NO_KEY)]
    return distinct
