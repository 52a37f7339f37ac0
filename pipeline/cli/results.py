"""Each stage's result as text, as JSON and as an exit code."""

import json
from typing import Any

import msgspec

from pipeline.config import Config
from pipeline.errors import DamagedError, RefusedError, TokenizerError, plural, printable, some
from pipeline.progress import size
from pipeline.report.terminal import comparison, summary, table
from pipeline.rules import Validation
from pipeline.stages.results import (
    Comparison,
    DerivedResult,
    GcResult,
    PinResult,
    PlanResult,
    RunResult,
    TrainResult,
    VerifyResult,
)
from pipeline.store.output import REPORT, snapshot_folder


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


def as_text(result: Any, config: Config) -> str:
    match result:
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
        case PinResult():
            lines = [f"Snapshot {result.snapshot} of {result.output} is {'pinned' if result.pinned else 'not pinned'}."]
        case DerivedResult():
            lines = _derived(result)
        case Comparison():
            lines = comparison(result.outputs)
        case _:
            folder = f"/{snapshot_folder(config.snapshot)}" if config.snapshot else ""
            lines = [*summary(result), f"Report: {str(config.output.dir).rstrip('/')}{folder}/{REPORT}"]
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


def _run(result: RunResult) -> list[str]:
    work = f"{plural(result.made, 'unit')} made, {result.reused:,} reused"
    if result.status == "share_done":
        return [f"This task's share is done: {work}. When all tasks have ended, a run without task.index publishes."]
    if result.status == "submitted" and (jobs := result.submission):
        return [
            f"Submitted array job {jobs.array_job} ({plural(jobs.tasks, 'task')}) and publishing job "
            f"{jobs.publish_job}.",
            f"Logs: {jobs.log_dir}",
            f"To cancel: scancel --name={jobs.name}",
        ]
    if result.status == "unchanged":
        mended = f" {plural(result.made, 'damaged unit')} remade." if result.made else ""
        return [
            "Nothing changed, so nothing was published: "
            f"{result.output} is up to date at snapshot {result.snapshot}.{mended}"
        ]
    head = f"Published snapshot {result.snapshot} of {result.output} (files: {result.changes})."
    if result.stats is None:
        return [head, f"{plural(result.documents or 0, 'document')}, {result.tokens:,} tokens; {work}."]
    return [head, *summary(result.stats), f"Report: {result.output.rstrip('/')}/{REPORT}"]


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
    return [*lines, f"A run would be refused. {result.refused}"] if result.refused else lines


def _verify(result: VerifyResult) -> list[str]:
    what = f"Snapshot {result.snapshot} of {result.output}"
    if result.ok:
        return [
            f"{what} is sound: {plural(result.parts, 'part')}, {plural(result.documents, 'document')}, "
            f"{result.tokens:,} tokens."
        ]
    verdict = (
        f"{what} is damaged: {plural(len(result.problems), 'problem')}. The next run remakes what its corpus still has."
    )
    return [*result.problems, verdict]


def _gc(result: GcResult) -> list[str]:
    verb = "Would delete" if result.dry_run else "Deleted"
    snapshots = f"Snapshots dropped: {some(result.dropped, 10) or 'none'}; kept: {some(result.kept, 10)}."
    return [
        *(result.files if result.dry_run else []),
        f"{verb} {plural(len(result.files), 'file')}, {size(result.bytes)}. {snapshots}",
    ]


def _derived(result: DerivedResult) -> list[str]:
    figures = result.figures
    head = f"{result.dir} is up to date with" if result.up_to_date else f"Wrote {result.dir} from"
    if "splits" not in figures:
        return [
            f"{head} snapshot {result.snapshot}: {plural(figures['documents'], 'document')}, "
            f"{figures['tokens']:,} {figures['dtype']} tokens.",
            f"Megatron's data path: {result.dir.rstrip('/')}/{figures['prefix']}",
        ]
    counts = ("documents", "rows", "tokens", "cuts", "padding", "dropped")
    rows = [
        [name, *(f"{split[key]:,}" for key in counts), f"{split['fill']:.2%}"]
        for name, split in figures["splits"].items()
    ]
    return [
        f"{head} snapshot {result.snapshot}: {figures['strategy']}, length {figures['length']}.",
        *table([["split", *counts, "fill"], *rows]),
    ]
