"""Judge a run's *delivery*: the files that are new or changed since the previous snapshot.

The totals of a large corpus hide one bad file, so each delivered file is judged by itself:

1. Find the delivered files, and what was lost. A file that was only renamed is neither.
2. Choose the earlier files to compare each with: those of its folder or, if that has too few, of the nearest folder
   above it that has enough. At the top, that is the whole corpus.
3. Join the files that are too small to judge. Small earlier files are joined likewise.
4. Look for damage (`damage.py`), and for figures that deviate (`usual.py`).

A file gets the benefit of the doubt. It is also compared with its own earlier version and, if step 2 passed over its
folder, with the one or two earlier files there. These are its *references*. What is usual in any of them is no news.

Nothing here reads the output. `build/evidence.py` supplies the previous snapshot's figures, and adds examples.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import msgspec

from pipeline.arrays import in_groups
from pipeline.stats.counts import SourceCounts, total_of
from pipeline.stats.damage import Harm, measure_damage, most_common_text
from pipeline.stats.model import Deviation
from pipeline.stats.sources import rates
from pipeline.stats.usual import BYTES_PER_TOKEN, WHITESPACE_SHARE, FileSet, Usual

# A folder needs this many earlier files to show what is usual in it.
_MIN_EARLIER_FILES = 3
# A file with fewer documents is not judged by itself.
_MIN_DOCUMENTS = 10
# Below this, only a gross difference shows in one file. So `different` judges such files again, together, if it finds
# nothing in them one by one. Small earlier files are joined into sets of about this size.
_AMPLE_DOCUMENTS = 30
# More earlier files than this would add time and no knowledge, so an even choice of them is taken.
_MAX_EARLIER_SETS = 200
# A changed file counts as a loss if it has shrunk by more than this share of its documents.
_MAX_UNREMARKED_SHRINKING = 0.1
# A file is much like its earlier version if its documents and its bytes per token have changed by at most these shares.
_MAX_CHANGE_OF_DOCUMENTS = 0.25
_MAX_CHANGE_OF_RATE = 0.01
# The files that lie directly in the corpus's folder are a folder of their own. The whole corpus has the subfolders too.
_TOP_FOLDER = "."
_WHOLE_CORPUS = ""


class LostDocuments(NamedTuple):
    """A file that is gone, or has fewer documents than before."""

    source: str
    documents: int  # how many it has lost
    is_total: bool


class DamagedFiles(NamedTuple):
    files: FileSet
    harm: Harm
    # The file and the record's number of one damaged document.
    source: str
    row: int


class DifferentFiles(NamedTuple):
    files: FileSet
    deviations: list[Deviation]
    compared_with: list[str]


@dataclass
class Comparison:
    """The corpus now and in the previous snapshot, each by the names of its files.

    `before` is None in a first build. `changed` names the files whose bytes differ. The members of an archive have no
    such record, so a file that is not in `listed`, the corpus's listing, is taken to have changed if its counts have.
    """

    now: dict[str, FileSet]
    before: dict[str, FileSet] | None = None
    changed: Collection[str] = ()
    listed: Collection[str] = ()
    _usual_by_folder: dict[str, Usual] = field(default_factory=dict)

    # What has come and gone

    @cached_property
    def delivered(self) -> list[FileSet]:
        before = self.before or {}
        delivered = []
        for name, file in self.now.items():
            if name not in before:
                is_delivered = name not in self._renames
            elif name in self.listed:
                is_delivered = name in self.changed
            else:
                # A takedown changes the counts of an archive's member too, although nothing was delivered.
                has_new_takedowns = file.counts.blocked != before[name].counts.blocked
                is_delivered = file.counts != before[name].counts and not has_new_takedowns
            if is_delivered:
                delivered.append(file)
        return delivered

    @cached_property
    def total(self) -> SourceCounts:
        return total_of([file.counts for file in self.delivered])

    @cached_property
    def losses(self) -> list[LostDocuments]:
        """The files that have lost documents, the largest loss first. A takedown is no loss."""
        renamed = set(self._renames.values())
        losses = []
        for name, earlier in (self.before or {}).items():
            had = earlier.counts.documents
            counts = self.now[name].counts if name in self.now else SourceCounts(name)
            has = counts.documents + max(0, counts.blocked - earlier.counts.blocked)
            if name not in renamed and had - has > _MAX_UNREMARKED_SHRINKING * had:
                losses.append(LostDocuments(name, had - has, is_total=not has))
        return sorted(losses, key=lambda loss: -loss.documents)

    @cached_property
    def _gone(self) -> list[FileSet]:
        return [file for name, file in (self.before or {}).items() if name not in self.now]

    @cached_property
    def _renames(self) -> dict[str, str]:
        """For each new file that has just the counts of one that is gone, the name of that one."""

        def without_name(file: FileSet) -> tuple[int, ...]:
            return msgspec.structs.astuple(file.counts)[1:]

        if not self.before or not self._gone:
            return {}
        gone_by_counts = defaultdict(list)
        for file in self._gone:
            gone_by_counts[without_name(file)].append(file.counts.source)
        renames = {}
        for name in sorted(self.now.keys() - self.before.keys()):
            if candidates := gone_by_counts.get(without_name(self.now[name])):
                renames[name] = candidates.pop()
        return renames

    # The judgements

    @cached_property
    def damaged(self) -> list[DamagedFiles]:
        """The files that have more damage than is usual, the worst first."""
        # A file may have been renamed and changed at once. Its earlier version is then among those that are gone.
        gone = [_joined_if_small(self._gone)] if self._gone else []
        found = []
        for folder, files in self._delivered_sets:
            references = [usual.sets for usual in self._references(folder, files)]
            harm = measure_damage(files, [*references, *gone])
            if harm and not self._is_much_like_its_unprofiled_version(files):
                found.append(DamagedFiles(files, harm, *self._example(files, harm.kind)))
        return sorted(found, key=lambda damaged: -damaged.harm.excess)

    @cached_property
    def different(self) -> list[DifferentFiles]:
        """The files that deviate from the earlier ones, the largest first."""
        if not self._earlier_by_folder:
            return []
        found = []
        for folder, delivered in self._by_folder.items():
            small = []
            for file in delivered:
                documents = file.counts.documents
                if documents >= _MIN_DOCUMENTS and (different := self._difference(folder, file)):
                    found.append(different)
                elif documents < _AMPLE_DOCUMENTS:
                    small.append(file)
            if small and (different := self._difference(folder, FileSet.joined(small))):
                found.append(different)
        return sorted(found, key=lambda different: -different.files.counts.tokens)

    def drifts(self, limit: float) -> Iterator[tuple[FileSet, Deviation]]:
        """Yield each rate that is further from its usual value than this fraction of it, and not by chance."""
        if not self._earlier_by_folder:
            return
        for folder, files in self._delivered_sets:
            references = self._references(folder, files)
            for figure in (BYTES_PER_TOKEN, WHITESPACE_SHARE):
                deviations = [usual.beyond_chance(files, figure) for usual in references]
                beyond_limit = [found for found in deviations if found and _is_beyond(found, limit)]
                differs_from_every_reference = len(beyond_limit) == len(references)
                if differs_from_every_reference:
                    yield files, beyond_limit[0]

    def _difference(self, folder: str, files: FileSet) -> DifferentFiles | None:
        usual, *others = self._references(folder, files)
        deviations = usual.deviations(files)
        if not deviations:
            return None
        for other in others:
            also_there = {deviation.figure for deviation in other.deviations(files)}
            deviations = [deviation for deviation in deviations if deviation.figure in also_there]
        if not deviations:
            return None
        return DifferentFiles(files, deviations, [file.counts.source for file in self._earlier_by_folder[folder]])

    def _is_much_like_its_unprofiled_version(self, files: FileSet) -> bool:
        """Whether this is a small change to a file of an earlier release, whose damage was never counted."""
        earlier = (self.before or {}).get(files.counts.source)
        if earlier is None or earlier.profile:
            return False
        had = earlier.counts.documents
        has_same_size = abs(files.counts.documents - had) <= _MAX_CHANGE_OF_DOCUMENTS * had
        rate_before = rates(earlier.counts)["bytes_per_token"]
        has_same_rate = abs(files.values["bytes_per_token"] - rate_before) <= _MAX_CHANGE_OF_RATE * rate_before
        return has_same_size and has_same_rate

    def _example(self, files: FileSet, kind: str) -> tuple[str, int]:
        """Return the file and row of a document with this kind of damage."""
        copied_hash, _ = most_common_text(files) or (None, None)
        for name in files.names:
            profile = self.now[name].profile
            if profile and kind == "mojibake" and profile.mojibake:
                return name, profile.mojibake_row
            if profile and kind == "copies" and copied_hash is not None and copied_hash in profile.common_texts:
                return name, profile.common_texts[copied_hash].row
        raise AssertionError("The damage of joined files is that of their profiles.")

    # What is compared with what

    @cached_property
    def _earlier_by_folder(self) -> dict[str, list[FileSet]]:
        """The earlier files that have tokens, under each folder that they are in, however deep."""
        folders = defaultdict(list)
        for name, file in (self.before or {}).items():
            if file.counts.tokens:
                for folder in _folders_of(name):
                    folders[folder].append(file)
        return dict(folders)

    @cached_property
    def _by_folder(self) -> dict[str, list[FileSet]]:
        """The delivered files that have tokens, by the folder whose earlier files they are compared with."""
        folders = defaultdict(list)
        for file in self.delivered:
            if file.counts.tokens:
                ample = filter(self._has_enough_files, _folders_of(file.counts.source))
                folders[next(ample, _WHOLE_CORPUS)].append(file)
        return folders

    def _has_enough_files(self, folder: str) -> bool:
        return len(self._earlier_by_folder.get(folder, ())) >= _MIN_EARLIER_FILES

    @cached_property
    def _delivered_sets(self) -> list[tuple[str, FileSet]]:
        """Each delivered file that is large enough, and each folder's small ones joined, with that folder."""
        sets = []
        for folder, delivered in self._by_folder.items():
            sets += [(folder, file) for file in delivered if file.counts.documents >= _MIN_DOCUMENTS]
            if small := [file for file in delivered if file.counts.documents < _MIN_DOCUMENTS]:
                sets.append((folder, FileSet.joined(small)))
        return sets

    def _references(self, folder: str, files: FileSet) -> list[Usual]:
        """Return what is usual in the folder, and then what else these files may rightly resemble."""
        if not self.before or not self._earlier_by_folder:
            return []
        if folder not in self._usual_by_folder:
            self._usual_by_folder[folder] = Usual(_joined_if_small(self._earlier_by_folder[folder]))
        references = [self._usual_by_folder[folder]]

        own_folders = sorted({_folders_of(name)[0] for name in files.names} - {folder})
        if neighbours := [file for own in own_folders for file in self._earlier_by_folder.get(own, ())]:
            references.append(Usual(_joined_if_small(neighbours)))
        versions = [
            self.before[name] for name in files.names if name in self.before and self.before[name].counts.tokens
        ]
        # Joined files are compared with their earlier versions only if most of them have one.
        if len(versions) > len(files.names) / 2:
            references.append(Usual([FileSet.joined(versions)]))
        return references


def _is_beyond(deviation: Deviation, limit: float) -> bool:
    usual = deviation.usual or 0
    return abs(deviation.value - usual) > limit * usual


def _folders_of(source: str) -> list[str]:
    """Return a file's folders from the inside out: "a/b/c.txt" gives "a/b", "a" and the whole corpus."""
    *parents, _ = source.split("/")
    folders = ["/".join(parents[:depth]) for depth in range(len(parents), 0, -1)]
    return [*(folders or [_TOP_FOLDER]), _WHOLE_CORPUS]


def _joined_if_small(files: Sequence[FileSet]) -> list[FileSet]:
    """Return earlier files as sets to compare with. Small files are joined with their neighbours by name."""
    groups = [[file] for file in files if file.counts.documents >= _MIN_DOCUMENTS]
    small = [file for file in files if file.counts.documents < _MIN_DOCUMENTS]
    groups += in_groups(small, lambda file: file.counts.documents, _AMPLE_DOCUMENTS)
    step = math.ceil(len(groups) / _MAX_EARLIER_SETS)
    return [FileSet.joined(group) for group in groups[::step]]
