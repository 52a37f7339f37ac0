"""Refuse to publish a training set that is empty, or that has shrunk far more than the user allows.

A nightly job replaces the folder that a trainer reads. A mistyped filter or a half-copied corpus must stop that job,
and leave the last good result in place.
"""

from pipeline.errors import RefusedError, plural
from pipeline.selection.figures import SelectFigures
from pipeline.selection.filters import COPY_REASONS
from pipeline.selection.select import Selection


def refuse_empty(selection: Selection) -> None:
    """Refuse a selection that leaves nothing to train on, in all or in one stage."""
    sizes = [selection.in_split("documents", stage) for stage in range(selection.stages)]
    if not any(sizes):
        causes = "; ".join(selection.why_empty(source) for source in range(len(selection.sources.inputs)))
        raise RefusedError(
            f"Nothing is left to train on: {causes}.", "Change the select.* or mix.* keys. Nothing was replaced."
        )
    if not all(sizes):
        name = list(selection.mix.stages)[sizes.index(0)]
        raise RefusedError(f"The stage {name} would have no document.", f"Raise mix.stages.{name}.tokens.")


def refuse_shrinking(selection: Selection, published: SelectFigures) -> None:
    """Refuse a selection that has lost more than `select.max_lost_fraction` of the published one's documents."""
    before = _documents_left(published)
    now = _documents_left(selection.figures())
    if now < (1 - selection.options.max_lost_fraction) * before:
        folder = selection.work.storage.root
        raise RefusedError(
            f"{folder} was chosen from {plural(before, 'document')}, and only {now:,} are left now.",
            "If this is meant, use another folder, or set select.max_lost_fraction=1. Nothing was replaced.",
        )


def _documents_left(figures: SelectFigures) -> int:
    """Count the documents that pass the filters. A dropped copy is no loss, since its text is still there."""
    total = 0
    for source in figures.sources:
        copies = sum(getattr(source.removed, reason.name) for reason in COPY_REASONS)
        total += source.considered - source.removed.total() + copies
    return total
