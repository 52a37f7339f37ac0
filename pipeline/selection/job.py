"""What the jobs `select`, `pack` and `export` share: a selection, a folder, and the way from the one to the other."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from typing import Any, Generic, Literal, Self, TypeVar

import msgspec

from pipeline.errors import some
from pipeline.jobs import exchange
from pipeline.jobs.runner import Deferred, Phase, Submission
from pipeline.jobs.work import Work
from pipeline.output.derived import WORK, DerivedFolder, DerivedManifest
from pipeline.output.recipe import digest
from pipeline.progress import log
from pipeline.selection import documents
from pipeline.selection.dedup import signatures
from pipeline.selection.select import Selection, SelectionSpec
from pipeline.stats.model import SelectFigures
from pipeline.storage.parts import Part
from pipeline.version import FORMAT_VERSION, __version__

F = TypeVar("F", bound=SelectFigures)
Files = dict[str, Part | bytes]


class DerivedResult(msgspec.Struct, frozen=True, kw_only=True):
    """`figures` is the JSON that the folder's tokenmill.json has too. It is empty until the job has committed."""

    format_version: int = FORMAT_VERSION
    dir: str
    snapshot: int
    up_to_date: bool
    figures: dict[str, Any]
    status: Literal["published", "unchanged", "share_done", "submitted"]
    made: int = 0
    submission: Submission | None = None


class DerivedJob(ABC, Generic[F]):
    """`settings` is all that decides the files, besides the sources' rows."""

    def __init__(self, folder: DerivedFolder[F], spec: SelectionSpec, settings: dict[str, Any]) -> None:
        self.folder = folder
        self.storage = folder.storage
        self.spec = spec
        self.settings = settings
        self._origins = [source.origin for source in spec.sources.inputs]
        self.fingerprint = self._fingerprint()
        places = [self.storage, *(source.snapshot.storage for source in spec.sources.inputs)]
        # Tasks are cut by these sizes, so the files of a run with others are of no use.
        layout = digest([self.fingerprint, __version__, documents.WINDOW, exchange.FAN_OUT, exchange.PASS_BYTES])[:16]
        self.work = Work(self.storage, f"{WORK}/{layout}", fork=all(place.folder for place in places))
        self.before, _ = folder.read()
        self._was_damaged = False
        self._result: tuple[F, Files] | None = None

    def _fingerprint(self) -> str:
        recipe = self.spec.sources.inputs[0].snapshot.manifest.recipe
        # The order of the sources counts, and a digest sorts the keys of the settings.
        mixed = [(o.name, o.fingerprint, o.recipe) for o in self._origins if self.spec.sources.is_mix]
        return digest([self.folder.kind, self._origins[0].fingerprint, recipe.entries, self.settings, *mixed])[:16]

    @abstractmethod
    def write(self, selection: Selection) -> Generator[Phase[Any], None, tuple[F, Files]]:
        """The phases that follow the selection, and then the figures and the folder's files."""

    @abstractmethod
    def is_entry(self, name: str) -> bool:
        """Whether a reader starts from this file."""

    def warn(self, figures: F) -> None:
        """Of what the figures show that the user may not expect."""
        if unchecked := [file.name for file in figures.benchmarks if file.unchecked == file.strings]:
            log.warning("no string is long enough to be looked for in %s", some(unchecked))

    def _is_up_to_date(self) -> bool:
        return bool(
            self.before and self.before.fingerprint == self.fingerprint and self.folder.is_complete(self.before)
        )

    def phases(self) -> Iterator[Phase[Any]]:
        self._result = None
        if not self._is_up_to_date():
            selection = yield from self.spec.phases(self.work)
            self._result = yield from self.write(selection)

    def reread(self) -> Self:
        """The folder may have changed while the job waited for its lock."""
        self.before, _ = self.folder.read()
        return self

    def plan_again(self) -> None:
        """One damaged file costs its task. After a second, none is trusted."""
        if self._was_damaged:
            self.folder.clear_work()
            if self.spec.options.dedup_mode != "off":
                signatures.forget(self.spec.sources)
        self._was_damaged = True

    def commit(self, made: int) -> DerivedResult:
        if self._result is None:
            assert self.before is not None
            self.folder.clear_work()
            self.warn(self.before.figures)
            return self._outcome("unchanged", self.before.figures, 0)
        (figures, files) = self._result
        first = self._origins[0]
        record = DerivedManifest(
            kind=self.folder.kind,
            output=first.output,
            snapshot=first.snapshot,
            snapshot_fingerprint=first.fingerprint,
            fingerprint=self.fingerprint,
            sources=self._origins,
            settings=self.settings,
            figures=figures,
        )
        self.folder.publish(record, files, self.is_entry)
        self.warn(figures)
        return self._outcome("published", figures, made)

    def unfinished(self, deferred: Deferred) -> DerivedResult:
        return msgspec.structs.replace(
            self._outcome(deferred.status, {}, deferred.made), submission=deferred.submission
        )

    def _outcome(
        self, status: Literal["published", "unchanged", "share_done", "submitted"], figures: object, made: int
    ) -> DerivedResult:
        return DerivedResult(
            dir=self.storage.root,
            snapshot=self._origins[0].snapshot,
            up_to_date=status == "unchanged",
            figures=msgspec.to_builtins(figures),
            status=status,
            made=made,
        )

    def warn_of_leaks(self) -> None:
        """A model that was judged on the folder's held-out documents may now be trained on them."""
        if self.before is None or self.before.fingerprint == self.fingerprint:
            return
        old = self.before.settings | self.before.settings.get("select", {})
        new = self.spec.options
        if not old.get("validation_fraction"):
            return
        fraction = old["validation_fraction"]
        seed = old.get("split_seed", 0)
        by = old.get("split_by", "ids")
        causes = []
        if (new.validation_fraction or 0) < fraction:
            causes.append(f"validation_fraction was {fraction:g} and is {new.validation_fraction:g}")
        if (new.split_seed, new.split_by) != (seed, by):
            causes.append(f"split_seed and split_by were {seed} and {by}, and are {new.split_seed} and {new.split_by}")
        if new.split_by == "ids" and self._has_new_ids(self.before):
            causes.append("the tokenizer or recipe has changed the ids that decide the split (see select.split_by)")
        if causes:
            log.warning(
                "documents that %s held out for validation move into train: %s", self.storage.root, "; ".join(causes)
            )

    def _has_new_ids(self, before: DerivedManifest[F]) -> bool:
        recipes = {origin.name: origin.recipe for origin in before.sources}
        return any(recipes.get(origin.name) not in (origin.recipe, "", None) for origin in self._origins)
