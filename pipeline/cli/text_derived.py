"""The printed results of `select`, `pack` and `export`, the commands that derive a folder from outputs.

Each says what was written, and ends with the same tables: what the stages of a mix hold, and what was left out.
"""

import shlex

import msgspec

from pipeline.cli.text_trainers import trainer_lines
from pipeline.commands.derive import SelectResult
from pipeline.config.sections.pack import DEFAULT_LENGTH
from pipeline.errors import plural
from pipeline.output.snapshot import REPORT
from pipeline.report.formatting import table
from pipeline.selection.figures import SelectFigures
from pipeline.selection.job import DerivedResult
from pipeline.selection.removed import list_pattern
from pipeline.selection.report import removal_tables, source_table, stage_tables
from pipeline.write import formats as export_formats
from pipeline.write.export import ExportedSplit, ExportFigures
from pipeline.write.pack import PackFigures


def select_lines(result: SelectResult) -> list[str]:
    figures = msgspec.convert(result, SelectFigures, from_attributes=True)
    lines = [*source_table(result.sources), *stage_tables(result.stages), *removal_tables(figures)]
    if result.dir:
        folder = result.dir.rstrip("/")
        lines.append(f"Left out, a row for each document: {folder}/{list_pattern(result.removed)}")
        lines.append(f"Report: {folder}/{REPORT}")
    return lines


def pack_lines(result: DerivedResult) -> list[str]:
    figures = msgspec.convert(result.figures, PackFigures)
    length = f"length {figures.length}" if figures.length else "rows of any length"
    lines = [f"{_heading(result, len(figures.sources))}: strategy {figures.strategy}, {length}."]
    lines.append(f"Train on this snapshot, which later packs leave unchanged: {result.path}")
    lines += _split_table(figures)
    for name, split in figures.splits.items():
        if split.length is None and split.longest:
            lines.append(
                f"The longest row of {name} has {plural(split.longest, 'token')}. "
                f"Rows of over {DEFAULT_LENGTH:,} tokens: {split.long_rows:,}. To limit them, set pack.length."
            )
        if split.fim or split.fim_skipped:
            rearranged = plural(split.fim, "piece")
            lines.append(f"Fill-in-the-middle in {name}: {rearranged} rearranged, {split.fim_skipped:,} left alone.")
    lines += trainer_lines(figures, result.dir, result.path or result.dir)
    if len(figures.sources) > 1:
        lines += source_table(figures.sources)
    return [*lines, *stage_tables(figures.stages), *removal_tables(figures)]


def _split_table(figures: PackFigures) -> list[str]:
    columns = ["documents", "rows", "tokens", "cuts", "padding", "dropped"]
    rows = [["split", *columns, "fill"]]
    for name, split in figures.splits.items():
        counts = [f"{getattr(split, column):,}" for column in columns]
        rows.append([name, *counts, f"{split.fill:.2%}"])
    return table(rows)


def export_lines(result: DerivedResult) -> list[str]:
    """Say what was exported, and give the arguments with which the trainer reads each training split."""
    figures = msgspec.convert(result.figures, ExportFigures)
    export_format = export_formats.FORMATS[figures.format]
    folder = result.dir.rstrip("/")
    counts = f"{plural(figures.documents, 'document')}, {figures.tokens:,} {figures.dtype} tokens"
    lines = [f"{_heading(result, len(figures.sources))}: {counts}."]

    def paths_of(split: ExportedSplit) -> list[str]:
        """A trainer takes either the split's folder or prefix, or each of its parts."""
        names = [split.prefix] if export_format.has_folders or not split.parts else split.parts
        return [f"{folder}/{name}" for name in names]

    validation_paths = []
    for split in figures.held_out.values():
        validation_paths += paths_of(split)
    # The figures of an export by an earlier release have only the totals of its one training split.
    training_splits = figures.trained or {"train": ExportedSplit(figures.prefix, figures.documents, figures.tokens)}
    for name, split in training_splits.items():
        arguments = export_format.arguments(export_formats.Paths(paths_of(split), validation_paths, figures.dtype))
        lines.append(f"For {name}, give {export_format.trainer}: {shlex.join(arguments)}")
    for name, split in figures.held_out.items():
        lines.append(f"For {name}, {plural(split.documents, 'document')}: {folder}/{split.prefix}")
    if figures.tokenizer:
        lines.append(f"For the tokenizer, give {export_format.trainer}: tokenizer_name_or_path: {figures.tokenizer}")
    if figures.carries_tokenizer:
        lines.append(f"Copy or link {folder}/{figures.tokenizer} into the folder in which you start the trainer.")
    return [*lines, *stage_tables(figures.stages), *removal_tables(figures)]


def _heading(result: DerivedResult, source_count: int) -> str:
    """Return the start of the first line, such as "Wrote packed from snapshot 3"."""
    origin = f"{source_count} sources" if source_count > 1 else f"snapshot {result.snapshot}"
    if result.up_to_date:
        return f"{result.dir} is up to date with {origin}"
    return f"Wrote {result.dir} from {origin}"
