"""Show one row of a pack, with the document behind each of its pieces.

A packed row holds pieces of several documents, and no trace of where they came from. That is in the pack's `index/`,
which has one file for each task that wrote rows, and one entry for each piece. The manifest says how many rows each
index file covers. So showing a row reads just one file of the index, and usually one file of rows.

The ids are decoded with the output that the pack was made from. If that cannot be found, they are shown as numbers.
"""

from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from pipeline import arrays
from pipeline.commands.showing.shown import Decoder, Document, ShowResult
from pipeline.errors import ConfigError, DamagedError, plural
from pipeline.output.derived import DerivedFolder, DerivedManifest, Origin, find_outputs
from pipeline.output.derived.pack_files import data_files
from pipeline.output.output import Output
from pipeline.output.snapshot import Snapshot
from pipeline.progress import log
from pipeline.storage.parts import read_part
from pipeline.storage.storage import Storage
from pipeline.write.layouts import unpack
from pipeline.write.pack import PackFigures

_PACK_AGAIN = "Run `tokenmill verify` on the pack, and then `pack` again."
# One row of an Arrow table, by column.
Record = dict[str, Any]


@dataclass(frozen=True)
class Pack:
    """One snapshot of a pack."""

    storage: Storage
    manifest: DerivedManifest[PackFigures]

    @staticmethod
    def is_at(location: str) -> bool:
        folder = DerivedFolder.open(location, "output.dir")
        return folder is not None and folder.kind == "pack"

    @classmethod
    def open(cls, location: str, key: str, snapshot: int | None) -> "Pack":
        """Open a snapshot of the pack that the config key `key` names. By default it is the current one."""
        folder = DerivedFolder(location, "pack", PackFigures, key)
        if not cls.is_at(location):
            folder.refuse_snapshot_folder(can_choose=True)
            raise ConfigError(f"{folder.root} is not a pack.", "Give the pack.dir of an earlier `tokenmill pack`.")
        manifest = folder.manifest(folder.choose(snapshot))
        if manifest.pending is not None:
            raise DamagedError(f"The last `pack` into {folder.root} has not finished.", "Run it again.")
        return cls(folder.storage, manifest)

    def show(self, split: str, row_number: int, output_dir: str | None) -> ShowResult:
        """Return a row as its pieces. `output_dir` is where the user says that the pack's output is now."""
        self._require_row(split, row_number)
        columns, index_entries = self._read_row(split, row_number)
        row = unpack(columns)
        borders = arrays.offsets_of(row.lengths).tolist()
        decoder = self._decoder(output_dir)
        is_mix = "mix" in self.manifest.settings
        documents = []
        for number, (start, end) in enumerate(pairwise(borders)):
            entry = index_entries[number] if index_entries else {}
            document = Document(
                source=entry.get("source"),
                row=entry.get("row"),
                id=entry.get("id"),
                input_ids=row.ids[start:end],
                assistant_masks=row.masks and row.masks[start:end],
                name=self.manifest.sources[entry["origin"]].name if is_mix and entry else None,
                start=entry.get("start"),
                position=start,
            )
            if row.pair_parts:
                document.set_pair(row.pair_parts)
            documents.append(decoder.fill_in(document) if decoder else document)
        return ShowResult(
            dir=self.storage.root,
            snapshot=self.manifest.number,
            split=split,
            index=row_number,
            padding=len(row.ids) - borders[-1],
            documents=documents,
        )

    def _require_row(self, split: str, row_number: int) -> None:
        splits = self.manifest.figures.splits
        if split not in splits:
            raise ConfigError(f"{self.storage.root} has no split {split}.", f"It has: {', '.join(splits)}.")
        if row_number >= splits[split].rows:
            raise ConfigError(
                f"show.index={row_number} is past the end: {split} has {plural(splits[split].rows, 'row')}.",
                "Rows count from 0.",
            )

    def _read_row(self, split: str, row_number: int) -> tuple[Record, list[Record]]:
        """Return a row, and the index entries of its pieces. A pack of the first release has no index."""
        index_files = self.manifest.figures.index.get(split, [])
        row_files = data_files(self.manifest)[split]
        if not index_files:
            log.warning("%s has no index of its documents; a new pack gets one", self.storage.root)
            return self._nth_row(row_files, row_number), []
        first_rows = arrays.offsets_of([file.rows for file in index_files])
        task = int(np.searchsorted(first_rows, row_number, side="right")) - 1
        row_in_task = row_number - int(first_rows[task])
        entries = []
        for batch in read_part(self.storage, self.manifest.part(index_files[task].path), _PACK_AGAIN):
            matching = np.flatnonzero(arrays.view(batch["packed_row"]) == row_in_task)
            entries += arrays.take(batch, matching).to_pylist()
        # A task writes a second file of rows only after a gigabyte. If none did, files of rows and of the index match.
        if len(row_files) == len(index_files):
            return self._nth_row([row_files[task]], row_in_task), entries
        return self._nth_row(row_files, row_number), entries

    def _nth_row(self, files: list[str], number: int) -> Record:
        for path in files:
            for batch in read_part(self.storage, self.manifest.part(path), _PACK_AGAIN):
                if number < len(batch):
                    return dict(batch.slice(number, 1).to_pylist()[0])
                number -= len(batch)
        raise DamagedError(f"{self.storage.root} has fewer rows than its manifest says.", _PACK_AGAIN)

    def _decoder(self, output_dir: str | None) -> Decoder | None:
        """Find a decoder in any of the pack's outputs, since all of them have one vocabulary."""
        for origin in self.manifest.sources:
            for output in find_outputs(self.storage, origin, output_dir):
                if decoder := _decoder_in(output, origin):
                    return decoder
        log.warning(
            "%s no longer has the pack's tokenizer, so only ids are shown; if it has moved, give it as output.dir",
            output_dir or self.manifest.output,
        )
        return None


def _decoder_in(output: Output, origin: Origin) -> Decoder | None:
    """Return a decoder for the tokenizer of one of the pack's sources, or None if this output does not have it.

    The source's snapshot may be gone, but every snapshot with the same recipe has the same tokenizer.
    """
    for number in reversed(output.snapshots(output.head())):
        with suppress(DamagedError):
            snapshot = Snapshot.open(output.storage, number)
            if origin.recipe == snapshot.manifest.recipe.id or origin.fingerprint == snapshot.manifest.fingerprint:
                return Decoder.of(snapshot)
    return None
