"""The results of `history` and `rollback` as lines of text. `text.py` chooses among such functions."""

from pipeline.build.rollback import RollbackResult
from pipeline.commands.history import HistoryResult
from pipeline.errors import plural, some
from pipeline.report.formatting import percent, table
from pipeline.stats.history import Run

# How many files of each kind a rollback names. Its JSON has all.
_MAX_NAMED_FILES = 20


def history_lines(result: HistoryResult) -> list[str]:
    if not result.runs:
        return [f"No run into {result.output} has published a snapshot or been stopped by a gate."]
    header = ["Time (UTC)", "Snapshot", "Documents", "Tokens", "Delivered", "Bytes/token", "Whitespace", "Special"]
    rows = table([[*header, "Rejects"], *map(_cells, result.runs)])
    remarks = ["", *map(_remark, result.runs)]
    return [
        *(f"{row}  {remark}".rstrip() for row, remark in zip(rows, remarks, strict=True)),
        "The columns from Delivered on are of the new and changed files: their tokens, and their figures.",
        f"Snapshots that are kept, the latest first: {some(reversed(result.kept), 10) or 'none'}.",
    ]


def _cells(run: Run) -> list[str]:
    cells = [run.time[:16].replace("T", " "), str(run.snapshot or "stopped"), f"{run.documents:,}", f"{run.tokens:,}"]
    delivery = run.delivery
    if delivery is None:
        return [*cells, "-", "-", "-", "-", "-"]
    rates = [f"{delivery.bytes_per_token:.2f}", percent(delivery.whitespace_share)] if delivery.tokens else ["-", "-"]
    return [*cells, f"{delivery.tokens:,}", *rates, f"{delivery.special_literals:,}", f"{delivery.rejected:,}"]


def _remark(run: Run) -> str:
    if run.failed_gates:
        return ", ".join(dict.fromkeys(f"{gate.gate} ({gate.figure})" for gate in run.failed_gates))
    if run.restores:
        return f"rollback to {run.restores}"
    if run.delivery and run.delivery.lost_documents:
        return f"lost {plural(run.delivery.lost_documents, 'document')}"
    return plural(run.new_findings, "new finding") if run.new_findings else ""


def rollback_lines(result: RollbackResult) -> list[str]:
    size = f"{plural(result.documents, 'document')}, {result.tokens:,} tokens"
    if result.status == "published":
        lines = [
            f"Published snapshot {result.snapshot} of {result.output}, with the rows of {result.restores}: {size}."
        ]
    else:
        lines = [f"Nothing was published: {result.output} already has the rows of snapshot {result.restores}."]

    changes = result.next_refresh
    if changes is None:
        lines.append("The next refresh follows the corpus again. `tokenmill plan` says which files it would add.")
    elif changes.added or changes.changed or changes.removed:
        for action, paths in (("add", changes.added), ("replace", changes.changed), ("drop", changes.removed)):
            if paths:
                lines.append(f"The next refresh would {action} again: {some(paths, _MAX_NAMED_FILES)}")
        remedies = []
        if changes.changed or changes.removed:
            remedies.append("restore the earlier files")
        if changes.added:
            remedies.append("leave bad new files out with corpus.exclude")
        lines.append(f"To prevent that, {', and '.join(remedies)}, before the next run or purge.")
    if result.recipe_differs:
        lines.append("These rows have another recipe. A refresh needs their settings, or output.rebuild=true.")
    return lines
