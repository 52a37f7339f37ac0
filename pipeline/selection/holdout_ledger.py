"""The record of every document that a pack or an export has ever held out for validation.

A model that is trained on today's pack may be compared with one that was validated on last month's. So a document that
was held out once must never reach train, even after it was edited, moved to another file or tokenized anew. Each result
therefore includes a file, `held-out-*.keys`, with the keys (hashes) by which those documents can be recognised. The
next result reads it, and writes it again with its own keys added. `held_out.py` has those steps.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.config import SelectConfig
from pipeline.output.derived import DerivedManifest
from pipeline.read.identity import NO_KEY, id_in_file_keys, position_keys
from pipeline.storage.parts import Part, read_part
from pipeline.storage.storage import Storage

HOW_TO_FORGET = "To train on them all the same, add select.forget_held_out=true, or use another folder."
_FILE_PREFIX = "held-out-"
_SPLIT_SETTINGS = ("validation_fraction", "split_seed", "split_by")
_NO_KEYS = np.zeros(0, np.uint64)


class LedgerKeys(NamedTuple):
    """The keys in a ledger, sorted."""

    all: Ints
    # The content keys of the last result's validation documents that have no id. A new tokenizer would lose these.
    content_only: Ints


@dataclass(frozen=True)
class HoldoutLedger:
    """What a folder's current result says about its validation split."""

    # The split's settings. All other keys are at their defaults.
    options: SelectConfig
    # The ids of the recipes that the sources were tokenized with.
    recipes: frozenset[str] = frozenset()
    file: Part | None = None
    # A pack from before there were ledgers has no `file`. Its index names its validation documents instead.
    validation_index: tuple[Part, ...] = ()

    @classmethod
    def empty(cls) -> "HoldoutLedger":
        return cls(SelectConfig())

    @classmethod
    def of(cls, result: DerivedManifest[Any] | None, options: SelectConfig) -> "HoldoutLedger":
        """Return the ledger of a folder's result. It is empty if there is none, or if the user wants to forget it."""
        if result is None or options.forget_held_out:
            return cls.empty()
        settings = result.settings | result.settings.get("select", {})  # The first release had them at the top.
        split = SelectConfig(**{key: settings[key] for key in _SPLIT_SETTINGS if key in settings})
        recipes = frozenset(origin.recipe for origin in result.sources if origin.recipe)
        for name in result.files:
            if name.startswith(_FILE_PREFIX):
                return cls(split, recipes, file=result.part(name))
        index = tuple(result.part(name) for name in result.files if name.startswith("index/validation"))
        return cls(split, recipes, validation_index=index)

    @property
    def holds_anything_out(self) -> bool:
        return bool(self.options.validation_fraction or self.file)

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

    def conflict_with(self, new: SelectConfig) -> str | None:
        """Name the old setting, if the new ones would not choose all documents that it chose.

        A larger fraction with the same seed and column chooses a superset, and so is no conflict.
        """
        old = self.options
        if not old.validation_fraction:
            return None
        if new.validation_fraction < old.validation_fraction:
            return f"select.validation_fraction was {old.validation_fraction:g}"
        if (new.split_seed, new.split_by) != (old.split_seed, old.split_by):
            return f"select.split_seed was {old.split_seed}, and select.split_by was {old.split_by}"
        return None


def ledger_file_name(file: Part) -> str:
    """Return the name under which a result publishes this ledger."""
    return f"{_FILE_PREFIX}{file.checksum[-16:]}-0.keys"


def sorted_keys(pieces: list[Ints]) -> Ints:
    """Return the distinct keys in these arrays, sorted, and without `NO_KEY`."""
    keys = np.sort(np.concatenate([_NO_KEYS, *pieces]))
    distinct: Ints = keys[arrays.changes(keys) & (keys != NO_KEY)]
    return distinct
