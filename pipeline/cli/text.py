"""Turn a command's result into what the command line gives back: text, JSON, and an exit code.

The commands return structs and print nothing, so that Python callers get the same results. `as_text` chooses by the
result's type. Each function below it returns the lines for one kind of result. Those for `select`, `pack` and `export`
are in `text_derived.py`, and the larger tables come from `pipeline.report`.
"""

import json
import os
import shutil
import sys
from typing import Any

import msgspec

from pipeline.build.job import RunResult
from pipeline.build.rollback import RollbackResult
from pipeline.cli.text_history import history_lines, rollback_lines
from pipeline.commands.history import HistoryResult
from pipeline.commands.results import (
    Comparison,
    GcResult,
    PinResult,
    PlanResult,
    PurgeResult,
    TrainResult,
    VerifyResult,
)
from pipeline.commands.showing.shown import ShowResult, lay_out
from pipeline.config import Config
from pipeline.errors import DamagedError, RefusedError, TokenizerError, plural, printable, some
from pipeline.execution.runner import Submission
from pipeline.output.purged_in import describe_not_checked
from pipeline.output.snapshot import REPORT
from pipeline.output.store import snapshot_folder
from pipeline.progress import size
from pipeline.report.compared import Compared
from pipeline.report.comparison import comparison
from pipeline.report.terminal import summary
from pipeline.stats.model import Stats
from pipeline.validation import Validation

# With these statuses, other processes are still to finish the job.
_UNFINISHED = ("share_done", "submitted")


def as_text(command: str, result: Any, config: Config) -> str:
    """Return a result as text for people. Control characters in it are escaped, since it quotes users' data."""
    match result:
        case ShowResult():
            return _shown(result)
        case Validation():
            lines = _validation(result)
        case RunResult():
            lines = _run(result)
        case TrainResult():
            lines = _train(result)
        case PlanResult():
            lines = _plan(result)
        case VerifyResult():
            lines = _verify(result)
        case GcResult():
            lines = _gc(result)
        case PurgeResult():
            lines = _purge(result)
        case HistoryResult():
            lines = history_lines(result)
        case RollbackResult():
            lines = rollback_lines(result)
        case PinResult():
            state = f"pinned, at {result.path}" if result.pinned else "not pinned"
            lines = [f"Snapshot {result.snapshot} of {result.output} is {state}."]
        case _ if command in ("select", "pack", "export"):
            lines = _derived(command, result)
        case Comparison():
            lines = _comparison(result)
        case _:  # The `stats` command returns the plain JSON of stats.json.
            lines = _statistics(result, str(config.output.dir), config.snapshot)
    return printable("\n".join(lines))


def as_json(result: object) -> str:
    """Return a result as JSON. It is all ASCII, so a user's text cannot send commands to a terminal."""
    return json.dumps(msgspec.to_builtins(result), indent=1)


def exit_code(result: object) -> int:
    """Return 0, unless a command that reports faults in its result, and does not raise for them, has found one."""
    match result:
        case Validation(ok=False):
            return TokenizerError.exit_code
        case VerifyResult(ok=False):
            return DamagedError.exit_code
        case PlanResult(refused=str()):
            return RefusedError.exit_code
    return 0


def _derived(command: str, result: Any) -> list[str]:
    if result.status in _UNFINISHED:
        return _unfinished(f"{plural(result.made, 'task')} made", result.submission)
    # Imported late, since it brings in all of `selection` and `write`, which would slow the start of every `run`.
    from pipeline.cli.text_derived import export_lines, pack_lines, select_lines

    if command == "select":
        return select_lines(result)
    return pack_lines(result) if command == "pack" else export_lines(result)


def _shown(result: ShowResult) -> str:
    """Lay out documents. `lay_out` escapes their control characters itself, because its colours are such characters."""
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    width = shutil.get_terminal_size(fallback=(100, 0)).columns
    return "\n".join(lay_out(result, width, coloured=coloured))


def _validation(result: Validation) -> list[str]:
    lines = [str(finding) for finding in result.findings]
    if result.roles:
        lines.append("Roles: " + ", ".join(f"{role} {token}" for role, token in result.roles.items()))
    rules_by_reason: dict[str, list[str]] = {}
    for skipped in result.skipped:
        rules_by_reason.setdefault(skipped.reason, []).append(skipped.rule)
    for reason, rules in rules_by_reason.items():
        lines.append(f"Skipped, because {reason}: {', '.join(rules)}")
    if result.ignored:
        lines.append(f"Waived: {', '.join(result.ignored)}")
    verdict = "passes" if result.ok else "fails"
    lines.append(f"{result.tokenizer} {verdict}: {result.tally()}.")
    return lines


def _train(result: TrainResult) -> list[str]:
    if not result.new_tokens:
        verb = "Trained" if result.trained else "Already trained:"
        return [f"{verb} {result.entries:,} entries, in {result.tokenizer}."]
    verb = "Added" if result.trained else "Already added:"
    lines = [f"{verb} {plural(result.new_tokens, 'token')}, for {result.entries:,} entries, in {result.tokenizer}."]
    if result.tokens_before and result.tokens_after:
        lines.append(
            f"Held-out text of {result.held_out_bytes:,} bytes: {result.tokens_before:,} tokens before, "
            f"{result.tokens_after:,} after ({result.tokens_after / result.tokens_before:.1%})."
        )
    lines.append("The model needs an embedding for each new token. new_tokens.json gives the old ids to start from.")
    return lines


def _run(result: RunResult) -> list[str]:
    work = f"{plural(result.made, 'unit')} made, {result.reused:,} reused"
    if result.status in _UNFINISHED:
        return _unfinished(work, result.submission)
    if result.status == "unchanged":
        line = (
            f"Nothing changed, so nothing was published: {result.output} is up to date at snapshot {result.snapshot}."
        )
        if result.made:
            line += f" {plural(result.made, 'damaged unit')} remade."
        return [line]
    heading = f"Published snapshot {result.snapshot} of {result.output} (files: {result.changes})."
    if result.stats is None:
        return [heading, f"{plural(result.documents or 0, 'document')}, {result.tokens:,} tokens; {work}."]
    return [heading, *_statistics(result.stats, result.output, snapshot=None)]


def _unfinished(work: str, jobs: Submission | None) -> list[str]:
    """Say what happens next, after a command that did one share of the work, or that submitted Slurm `jobs`."""
    if jobs is None:
        return [f"This task's share is done: {work}. When all tasks have ended, a run without task.index publishes."]
    return [
        f"Submitted array job {jobs.array_job} ({plural(jobs.tasks, 'task')}) and publishing job {jobs.publish_job}.",
        f"Logs: {jobs.log_dir}",
        f"To cancel: scancel --name={jobs.name}",
    ]


def _statistics(stats_json: object, output: str, snapshot: int | None) -> list[str]:
    """Summarize the statistics, and say where the report is. The current snapshot's is at the top of the output."""
    report_folder = output.rstrip("/")
    if snapshot:
        report_folder += f"/{snapshot_folder(snapshot)}"
    return [*summary(msgspec.convert(stats_json, Stats)), f"Report: {report_folder}/{REPORT}"]


def _comparison(result: Comparison) -> list[str]:
    lines = comparison(msgspec.convert(result.outputs, list[Compared]), result.by)
    if result.report:
        lines.append(f"Report: {result.report}")
    return lines


def _plan(result: PlanResult) -> list[str]:
    since = f"since snapshot {result.snapshot}" if result.snapshot else "for a new output"
    lines = [f"Input files {since}: {result.changes}."]
    for change, paths in (("added", result.added), ("changed", result.changed), ("removed", result.removed)):
        if paths:
            lines.append(f"  {change}: {some(paths)}")
    if result.trains:
        lines.append("A vocabulary would be trained first.")
    work = f"{size(result.bytes_to_do)} in {plural(result.units_to_do, 'unit')}"
    lines.append(f"To tokenize: {work}; {result.units_reused:,} reused.")

    if result.refused:
        lines.append(f"A run would be refused. {result.refused}")
    elif result.publishes:
        lines.append(f"A new snapshot would be published: {result.reason}.")
    else:
        lines.append("No new snapshot is due.")
    return lines


def _verify(result: VerifyResult) -> list[str]:
    if result.is_share:
        return ["This share has been read. When all shares have, run `verify` without task.index for the verdict."]
    return [*result.problems, _verify_verdict(result)]


def _verify_verdict(result: VerifyResult) -> str:
    problems = plural(len(result.problems), "problem")
    if result.others:
        if result.ok:
            return f"These are sound: {', '.join([result.output, *result.others])}."
        return f"{problems}. {result.remedy}"

    if result.kind != "output":
        if result.ok:
            return f"Snapshot {result.snapshot} of {result.output} is sound: {plural(result.parts, 'file')}."
        return f"{result.output} fails the check. {result.remedy}"

    subject = f"Snapshot {result.snapshot} of {result.output}" if result.snapshot else result.output
    if result.ok:
        counts = f"{plural(result.parts, 'part')}, {plural(result.documents, 'document')}, {result.tokens:,} tokens"
        return f"{subject} is sound: {counts}."
    return f"{subject} is damaged: {problems}. {result.remedy}"


def _gc(result: GcResult) -> list[str]:
    lines = []
    verb = "Would delete" if result.dry_run else "Deleted"
    for folder in (result, *result.others):
        if result.others:
            lines.append(f"{folder.output}:")
        if result.dry_run:
            lines += folder.files
        snapshots = f"Snapshots dropped: {some(folder.dropped, 10) or 'none'}; kept: {some(folder.kept, 10)}."
        lines.append(f"{verb} {plural(len(folder.files), 'file')}, {size(folder.bytes)}. {snapshots}")
    return lines


def _purge(result: PurgeResult) -> list[str]:
    units = plural(result.made, "unit")
    files = f"{plural(len(result.files), 'file')}, {size(result.bytes)}"
    if result.dry_run:
        lines = [*result.files, f"Would make {units}, and delete {files}."]
    else:
        lines = [f"Made {units}, and deleted {files}."]
    lines.append(f"Listed ids that match a document: {result.matched:,}.")
    lines.append(f"Their documents were in {_snapshots(result.held)}. Kept: {_snapshots(result.kept)}.")
    if result.dry_run and result.snapshot in result.dropped:
        lines.append(f"A new snapshot without these documents would replace snapshot {result.snapshot}.")

    if result.unmatched:
        # A dry run tokenizes no new files, in which an id may yet be found.
        so_far = " so far" if result.dry_run else ""
        lines.append(f"Listed ids that match nothing{so_far}: {some(result.unmatched, 100)}")
    if not result.matched:
        lines.append("Ids come from corpus.id_field. A document without one goes by FILE or FILE:ROW.")
    if result.copies:
        lines.append(f"These have the same text under another id: {some(result.copies, 100)}")
    if result.unchecked:
        lines.append(f"They may also have been in the snapshots that gc had deleted: {some(result.unchecked, 10)}.")
    if result.pinned and result.dry_run:
        lines.append(f"Pinned, and deleted only with purge.drop_pinned=true: {_snapshots(result.pinned)}.")
    if result.foreign:
        lines.append(f"Not written by tokenmill, so neither checked nor deleted: {some(result.foreign)}")
    if result.not_checked:
        lines.append(describe_not_checked(result.not_checked))
    return lines + result.derived


def _snapshots(numbers: list[int]) -> str:
    """Return "no snapshot", "snapshot 1" or "snapshots 1, 2"."""
    if not numbers:
        return "no snapshot"
    noun = "snapshot" if len(numbers) == 1 else "snapshots"
    return f"{noun} {', '.join(map(str, numbers))}"
