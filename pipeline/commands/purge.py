"""The `purge` command: remove the documents that `corpus.blocklist` names from an output, for good.

The *ledger* is the file in which an output remembers what must stay out of it: see `output/ledger.py`. A *copy* is a
document that is not listed, but has the text or the tokens of one that is. A snapshot is *affected* if it holds a
listed document or a copy, or cannot be checked. Otherwise it is *clean*. With `purge.keep_copies`, copies do not count.

Each step can be repeated, so a purge that is killed is finished by the next one.

1. Search all snapshots for the documents, and stop if a pinned one holds them. Nothing has changed so far.
2. Run as usual, without the documents and their copies. The run stores the ledger, and then publishes a clean snapshot.
   After a crash here, readers see the old rows or the new ones. Once the ledger is stored, every run drops the
   documents, but the old snapshots still have them.
3. Take the lock, search again, and record in the ledger which snapshots are affected. After a crash here, the files are
   still there, but `pack` refuses those snapshots and `verify` reports what was made from them.
4. Delete the affected snapshots, the parts that only they used, and all caches, scratch files and logs. After a crash
   here, some of these files remain, and the next purge finds them because no clean snapshot needs them.
5. Check the packs, exports and selections that were made from the output. They are reported, and never changed.

A dry run does step 1, plans step 2, and reports what the others would do.
"""

from dataclasses import dataclass, replace

import msgspec

from pipeline.build.gather import SUMS
from pipeline.build.history import STOPPED_REPORT
from pipeline.build.part_search import PartSearch
from pipeline.build.pending_ledger import TakedownRequest
from pipeline.commands.maintenance.gc import delete_loose_files
from pipeline.commands.maintenance.purge import (
    Findings,
    find_garbage,
    is_ours,
    leftovers_among,
    search_snapshots,
    with_findings,
)
from pipeline.commands.results import PurgeResult
from pipeline.commands.tokenize import plan_for, tokenize_into
from pipeline.config import Config, TaskConfig
from pipeline.config.checks import check
from pipeline.errors import BusyError, ConfigError, DamagedError, RefusedError, some
from pipeline.execution.executors.local import alone
from pipeline.execution.executors.slurm import old_logs
from pipeline.execution.scan import Scanner
from pipeline.output.ledger import Ledger, LedgerEntry
from pipeline.output.output import Output
from pipeline.output.purged_in import check_known_folders, describe_not_checked
from pipeline.read.blocklist import Blocklist, read_ids
from pipeline.read.identity import name_hash


def purge(config: Config) -> PurgeResult:
    """Remove the listed documents from `output.dir`. Raises DamagedError if a pack or an export still holds one."""
    check(config)
    command = _Purge.of(config)
    if config.purge.dry_run or config.gc.dry_run:
        return command.dry_run()
    result = command.run()
    if result.derived:
        lines = [f"{result.output} is purged, but what was made from it is not:", *result.derived]
        if result.not_checked:
            lines.append(describe_not_checked(result.not_checked))
        raise DamagedError(
            "\n".join(lines),
            "For each of these folders, repeat its `pack`, `export` or `select` with the same keys, or delete the "
            "folder. Then run purge again.",
        )
    return result


@dataclass(frozen=True)
class _Purge:
    """One purge. `ids` is the blocklist as the user wrote it, and `request` asks the ledger to purge those."""

    config: Config
    output: Output
    ids: list[str]
    request: TakedownRequest
    search: PartSearch

    @classmethod
    def of(cls, config: Config) -> "_Purge":
        """Check that there is something to purge, and an output to purge it from."""
        output = Output(config.output.dir)
        ids = read_ids(config.corpus.blocklist)
        if not ids:
            raise ConfigError(
                "There is no id to purge.", "Give a file with one id on each line: corpus.blocklist=FILE."
            )
        if not (config.corpus.paths() or config.corpus.dataset):
            raise ConfigError(
                "`purge` tokenizes again, and no corpus is given.", "Give it all the keys of your usual run."
            )
        if not output.is_claimed(allow_corrupt=config.output.rebuild):
            raise ConfigError(
                f"{output.root} is not an output.", "Check output.dir. For a new one, use `tokenmill run`."
            )
        # Files can be deleted only once the new snapshot is there, so a purge is never a share, and waits for Slurm.
        config = replace(config, task=TaskConfig(), executor=replace(config.executor, wait=True))
        listed = Blocklist.of(ids)
        to_purge = dict.fromkeys(listed.hashes, LedgerEntry())
        request = replace(TakedownRequest.of(config, listed), to_purge=to_purge)
        return cls(config, output, ids, request, PartSearch(Scanner.of(output.storage, config)))

    def run(self) -> PurgeResult:
        """Do the five steps that this module's docstring lists."""
        # Step 1: search, and change nothing.
        before = self._search_snapshots(self.search)
        self._refuse_pinned(before)

        # Step 2: publish a clean snapshot. That deletes the report of a stopped run, which the result must still list.
        storage = self.output.storage
        stopped_report = storage.files().get(STOPPED_REPORT)
        request = replace(self.request, to_purge=before.entries)
        made = tokenize_into(self.output, self.search, request, self.config).made

        with alone(storage), storage.working():
            # Step 3: search again, now that no other run can publish, and record the affected snapshots.
            findings = self._search_snapshots(self.search)
            self._refuse_pinned(findings)
            self._require_clean_current(findings)
            stored = Ledger.read(storage)
            ledger = with_findings(stored, findings, self.request.id_field)
            # A share of another run holds no lock, and may still be writing. Its workers read the ledger after they
            # write, and delete what is purged. So the ledger must be stored before `_sweep` lists the files.
            if ledger != stored:
                ledger.save(storage)
            # The new snapshot may have dropped the copies, so the result also names those of the first search.
            findings.copies = list(dict.fromkeys([*before.copies, *findings.copies]))
            result = self._sweep(findings, ledger, self.search, made, dry_run=False)
        if stopped_report and STOPPED_REPORT not in result.files:
            files = sorted([*result.files, STOPPED_REPORT])
            return msgspec.structs.replace(result, files=files, bytes=result.bytes + stopped_report.size)
        return result

    def dry_run(self) -> PurgeResult:
        # A search on a cluster would leave receipts and logs in the output.
        search = PartSearch(self.search.scanner.here())
        findings = self._search_snapshots(search)
        plan = plan_for(self.output, search, replace(self.request, to_purge=findings.entries), self.config)
        if plan.refused:
            raise RefusedError(plan.refused)
        ledger = with_findings(Ledger.read(self.output.storage), findings, self.request.id_field)
        return self._sweep(findings, ledger, search, plan.units_to_do, dry_run=True)

    def _search_snapshots(self, search: PartSearch) -> Findings:
        return search_snapshots(self.output, search, self.request, rebuild=self.config.output.rebuild)

    def _refuse_pinned(self, findings: Findings) -> None:
        if findings.pinned and not self.config.purge.drop_pinned:
            raise RefusedError(
                f"Pinned snapshots of {self.output.root} hold listed documents: {some(findings.pinned, 10)}.",
                "A job may be reading them. To delete them all the same, add purge.drop_pinned=true. "
                "Nothing was deleted.",
            )

    def _require_clean_current(self, findings: Findings) -> None:
        if findings.is_current_damaged:
            raise DamagedError(
                f"{self.output.root} has a damaged part, which cannot be searched for the listed documents.",
                "Run `tokenmill verify`, which marks the part to be made again. Then run purge again. "
                "Nothing was deleted.",
            )
        if findings.head.current not in findings.clean:
            raise BusyError(f"Another run has published to {self.output.root} meanwhile.", "Run purge again.")

    def _sweep(
        self, findings: Findings, ledger: Ledger, search: PartSearch, made: int, *, dry_run: bool
    ) -> PurgeResult:
        """Steps 4 and 5: list the files that must go, delete them unless this is a dry run, and report."""
        output = self.output
        storage = output.storage
        garbage = find_garbage(output, findings, search, self.request.keep_copies)
        present = storage.files()
        others = leftovers_among(present) | old_logs(storage, 0)
        if not dry_run:
            output.delete(findings.head, garbage)
            # `SUMS` is a cache of partial statistics, which quote documents.
            delete_loose_files(storage, [*others, SUMS])
        files = garbage.files | others

        given = [folder for folder in (self.config.pack.dir, self.config.export.dir, self.config.select.dir) if folder]
        folders = check_known_folders(output, ledger, given, remember=not dry_run)
        unmatched = [id for id in self.ids if findings.entries[name_hash(id)].matched_as is None]
        return PurgeResult(
            output=output.root,
            dry_run=dry_run,
            snapshot=findings.head.current,
            made=made,
            matched=len(self.ids) - len(unmatched),
            unmatched=unmatched,
            copies=findings.copies,
            held=sorted(ledger.affected_snapshots),
            unchecked=ledger.unchecked_snapshots,
            dropped=sorted(findings.affected),
            pinned=findings.pinned,
            kept=garbage.kept,
            files=sorted(files),
            bytes=sum(entry.size for entry in files.values()),
            foreign=sorted(path for path in present if path not in files and not is_ours(path)),
            derived=folders.problems,
            not_checked=folders.missing,
        )
