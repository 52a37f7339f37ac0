"""Each stage's result as text, as JSON and as an exit code."""

import json
import os
import shlex
import shutil
import sys
from typing import Any

import msgspec

from pipeline.config import Config
from pipeline.errors import DamagedError, RefusedError, TokenizerError, plural, printable, some
from pipeline.jobs.runner import Submission
from pipeline.output.snapshot import REPORT, snapshot_folder
from pipeline.packing import formats as export_formats
from pipeline.packing.export import ExportedSplit, ExportFigures
from pipeline.packing.pack import PackFigures
from pipeline.progress import size
from pipeline.report.compared import Compared
from pipeline.report.comparison import comparison
from pipeline.report.formatting import table
from pipeline.report.selection import removal_tables, source_table, stage_tables
from pipeline.report.terminal import summary
from pipeline.rules import Validation
from pipeline.selection.job import DerivedResult
from pipeline.selection.removed import list_pattern
from pipeline.showing.shown import ShowResult, lay_out
from pipeline.stages.results import (
    Comparison,
    GcResult,
    PinResult,
    PlanResult,
    PurgeResult,
    SelectResult,
    TrainResult,
    VerifyResult,
)
from pipeline.stats.model import SelectFigures, Stats
from pipeline.tokenizing.job import RunResult


def exit_code(result: object) -> int:
    match result:
        case Validation(ok=False):
            return TokenizerError.exit_code
        case VerifyResult(ok=False):
            return DamagedError.exit_code
        case PlanResult(refused=str()):
            return RefusedError.exit_code
    return 0


def as_json(result: object) -> str:
    return json.dumps(msgspec.to_builtins(result), indent=1)  # ASCII only, so no text can drive a terminal


def as_text(command: str, result: Any, config: Config) -> str:
    match result:
        case ShowResult():  # it spells out control characters itself, since its colours are some
            coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
            return "\n".join(lay_out(result, shutil.get_terminal_size((100, 0)).columns, coloured=coloured))
        case Validation():
            lines = _validation(result)
        case RunResult():
            lines = _run(result)
        case TrainResult():
            verb = "Trained" if result.trained else "Already trained:"
            lines = [f"{verb} {result.entries:,} entries, in {result.tokenizer}."]
        case PlanResult():
            lines = _plan(result)
        case VerifyResult():
            lines = _verify(result)
        case GcResult():
            lines = _gc(result)
        case PurgeResult():
            lines = _purge(result)
        case PinResult():
            lines = [f"Snapshot {result.snapshot} of {result.output} is {'pinned' if result.pinned else 'not pinned'}."]
        case DerivedResult() | SelectResult() if result.status in ("share_done", "submitted"):
            lines = _handed_over(f"{plural(result.made, 'task')} made", result.submission)
        case DerivedResult():
            lines = _packed(result) if command == "pack" else _exported(result)
        case SelectResult():
            lines = _selected(result)
        case Comparison():
            lines = comparison(msgspec.convert(result.outputs, list[Compared]), result.by)
            lines += [f"Report: {result.report}"] if result.report else []
        case _:
            lines = _statistics(result, str(config.output.dir), config.snapshot)
    return printable("\n".join(lines))


def _validation(result: Validation) -> list[str]:
    lines = [str(finding) for finding in result.findings]
    if result.roles:
        lines.append("Roles: " + ", ".join(f"{role} {token}" for role, token in result.roles.items()))
    for reason in dict.fromkeys(skipped.reason for skipped in result.skipped):
        lines.append(f"Skipped, because {reason}: " + ", ".join(s.rule for s in result.skipped if s.reason == reason))
    if result.ignored:
        lines.append(f"Waived: {', '.join(result.ignored)}")
    return [*lines, f"{result.tokenizer} {'passes' if result.ok else 'fails'}: {result.tally()}."]


def _handed_over(work: str, jobs: Submission | None) -> list[str]:
    if jobs is None:
        return [f"This task's share is done: {work}. When all tasks have ended, a run without task.index publishes."]
    return [
        f"Submitted array job {jobs.array_job} ({plural(jobs.tasks, 'task')}) and publishing job {jobs.publish_job}.",
        f"Logs: {jobs.log_dir}",
        f"To cancel: scancel --name={jobs.name}",
    ]


def _run(result: RunResult) -> list[str]:
    work = f"{plural(result.made, 'unit')} made, {result.reused:,} reused"
    if result.status in ("share_done", "submitted"):
        return _handed_over(work, result.submission)
    if result.status == "unchanged":
        mended = f" {plural(result.made, 'damaged unit')} remade." if result.made else ""
        return [
            "Nothing changed, so nothing was published: "
            f"{result.output} is up to date at snapshot {result.snapshot}.{mended}"
        ]
    head = f"Published snapshot {result.snapshot} of {result.output} (files: {result.changes})."
    if result.stats is None:
        return [head, f"{plural(result.documents or 0, 'document')}, {result.tokens:,} tokens; {work}."]
    return [head, *_statistics(result.stats, result.output, None)]


def _statistics(figures: object, output: str, snapshot: int | None) -> list[str]:
    stats = msgspec.convert(figures, Stats)
    folder = f"/{snapshot_folder(snapshot)}" if snapshot else ""
    return [*summary(stats), f"Report: {output.rstrip('/')}{folder}/{REPORT}"]


def _plan(result: PlanResult) -> list[str]:
    since = f"since snapshot {result.snapshot}" if result.snapshot else "for a new output"
    lines = [f"Source files {since}: {result.changes}."]
    lines += [
        f"  {name}: {some(paths)}" for name in ("added", "changed", "removed") if (paths := getattr(result, name))
    ]
    if result.trains:
        lines.append("A vocabulary would be trained first.")
    lines.append(
        f"To tokenize: {size(result.bytes_to_do)} in {plural(result.units_to_do, 'unit')}; "
        f"{result.units_reused:,} reused."
    )
    if result.refused:
        return [*lines, f"A run would be refused. {result.refused}"]
    return [
        *lines,
        f"A new snapshot would be published: {result.reason}." if result.publishes else "No new snapshot is due.",
    ]


def _verify(result: VerifyResult) -> list[str]:
    if result.is_share:
        return ["This share is read. When all are, `verify` without task.index gives the verdict."]
    if result.others:
        sound = f"These are sound: {', '.join([result.output, *result.others])}."
        return [*result.problems, sound if result.ok else f"{plural(len(result.problems), 'problem')}. {result.remedy}"]
    if result.kind != "output":
        verdict = f"is sound: {plural(result.parts, 'file')}." if result.ok else f"fails the check. {result.remedy}"
        return [*result.problems, f"{result.output} {verdict}"]
    what = f"Snapshot {result.snapshot} of {result.output}" if result.snapshot else result.output
    if result.ok:
        return [
            f"{what} is sound: {plural(result.parts, 'part')}, {plural(result.documents, 'document')}, "
            f"{result.tokens:,} tokens."
        ]
    verdict = f"{what} is damaged: {plural(len(result.problems), 'problem')}. {result.remedy}"
    return [*result.problems, verdict]


def _gc(result: GcResult) -> list[str]:
    verb = "Would delete" if result.dry_run else "Deleted"
    snapshots = f"Snapshots dropped: {some(result.dropped, 10) or 'none'}; kept: {some(result.kept, 10)}."
    return [
        *(result.files if result.dry_run else []),
        f"{verb} {plural(len(result.files), 'file')}, {size(result.bytes)}. {snapshots}",
    ]


def _purge(result: PurgeResult) -> list[str]:
    def numbers(snapshots: list[int]) -> str:
        return f"snapshot{'s' * (len(snapshots) > 1)} {', '.join(map(str, snapshots))}" if snapshots else "no snapshot"

    files = f"{plural(len(result.files), 'file')}, {size(result.bytes)}"
    made, deleted = ("Would make", "delete") if result.dry_run else ("Made", "deleted")
    lines = [
        *(result.files if result.dry_run else []),
        f"{made} {plural(result.made, 'unit')}, and {deleted} {files}.",
        f"Listed ids that match a document: {result.matched:,}.",
        f"Their documents were in {numbers(result.held)}. Kept: {numbers(result.kept)}.",
    ]
    if result.unmatched:
        lines.append(f"Listed ids that match nothing{' so far' * result.dry_run}: {some(result.unmatched, 100)}")
    if not result.matched:
        lines.append("Ids come from corpus.id_field. A document without one goes by FILE or FILE:ROW.")
    if result.copies:
        lines.append(f"These have the same text under another id: {some(result.copies, 100)}")
    if result.unchecked:
        lines.append(f"They may also have been in the snapshots that gc had deleted: {some(result.unchecked, 10)}.")
    if result.pinned and result.dry_run:
        lines.append(f"Pinned, and deleted only with purge.drop_pinned=true: {numbers(result.pinned)}.")
    if result.foreign:
        lines.append(f"Not written by tokenmill, so neither checked nor deleted: {some(result.foreign)}")
    return lines + result.derived


def _origin(result: DerivedResult, sources: int) -> str:
    head = f"{result.dir} is up to date with" if result.up_to_date else f"Wrote {result.dir} from"
    return f"{head} {sources} sources" if sources > 1 else f"{head} snapshot {result.snapshot}"


def _selected(result: SelectResult) -> list[str]:
    folder = (result.dir or "").rstrip("/")
    listed = f"Left out, a row for each document: {folder}/{list_pattern(result.removed)}"
    files = [listed, f"Report: {folder}/{REPORT}"] if folder else []
    figures = msgspec.convert(result, SelectFigures, from_attributes=True)
    return [*source_table(result.sources), *stage_tables(result.stages), *removal_tables(figures), *files]


def _packed(result: DerivedResult) -> list[str]:
    figures = msgspec.convert(result.figures, PackFigures)
    counts = ("documents", "rows", "tokens", "cuts", "padding", "dropped")
    rows = [
        [name, *(f"{getattr(split, key):,}" for key in counts), f"{split.fill:.2%}"]
        for name, split in figures.splits.items()
    ]
    return [
        f"{_origin(result, len(figures.sources))}: {figures.strategy}, length {figures.length}.",
        *table([["split", *counts, "fill"], *rows]),
        *(
            f"Fill-in-the-middle in {name}: {plural(split.fim, 'piece')} rearranged, {split.fim_skipped:,} left alone."
            for name, split in figures.splits.items()
            if split.fim or split.fim_skipped
        ),
        *(source_table(figures.sources) if len(figures.sources) > 1 else []),
        *stage_tables(figures.stages),
        *removal_tables(figures),
    ]


def _exported(result: DerivedResult) -> list[str]:
    figures = msgspec.convert(result.figures, ExportFigures)
    form = export_formats.FORMATS[figures.format]

    def places(split: ExportedSplit) -> list[str]:
        names = [split.prefix] if form.has_folders or not split.parts else split.parts
        return [f"{result.dir.rstrip('/')}/{name}" for name in names]

    held_out = [place for split in figures.held_out.values() for place in places(split)]
    trained = figures.trained or {"train": ExportedSplit(figures.prefix, figures.documents, figures.tokens)}
    return [
        f"{_origin(result, len(figures.sources))}: {plural(figures.documents, 'document')}, "
        f"{figures.tokens:,} {figures.dtype} tokens.",
        *(
            f"For {name}, give {form.trainer}: "
            + shlex.join(form.arguments(export_formats.Paths(places(split), held_out, figures.dtype)))
            for name, split in trained.items()
        ),
        *(
            f"For {name}, {plural(split.documents, 'document')}: {result.dir.rstrip('/')}/{split.prefix}"
            for name, split in figures.held_out.items()
        ),
        *stage_tables(figures.stages),
        *removal_tables(figures),
    ]
