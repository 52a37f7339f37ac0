"""Refuse to publish a training set that is empty, or that has shrunk far more than the user allows.

A nightly job replaces the folder that a trainer reads. A mistyped filter or a half-copied corpus must stop that job,
and leave the last good result in place.
"""

from pipeline.errors import RefusedError, plural
from pipeline.selection.figures import SelectFigures
from pipeline.selection.filters import COPY_REASONS
from pipeline.selection.mixing import measure_of
from pipeline.selection.select import Selection
from pipeline.selection.statuses import Status


def refuse_empty(selection: Selection) -> None:
    """Refuse a selection that leaves nothing to train on, in all or in one stage."""
    sources = range(len(selection.sources.inputs))
    for stage in range(selection.stages):
        if selection.in_split("documents", stage):
            continue
        if not any(selection.count("documents", source, Status.TRAIN) for source in sources):
            causes = "; ".join(map(selection.why_empty, sources))
            raise RefusedError(
                f"Nothing is left to train on: {causes}.", "Change the select.* or mix.* keys. Nothing was replaced."
            )
        _refuse_small_quotas(selection, stage)


def _refuse_small_quotas(selection: Selection, stage: int) -> None:
    """Refuse a stage that is empty although there are documents, since none of them fits into its quota."""
    mix = selection.mix
    if mix.stages:
        name = list(mix.stages)[stage]
        subject, remedy = f"The stage {name}", f"Raise mix.stages.{name}.tokens."
    else:
        subject = "The mix"
        remedy = "Raise the sources' epochs or weights." if mix.tokens is None else "Raise mix.tokens."
    causes = []
    for index, source in enumerate(selection.sources.inputs):
        quota = selection.mixture.quotas[stage][index]
        documents = selection.count("documents", index, Status.TRAIN)
        if quota and documents:
            mean_length = selection.count(measure_of(mix), index, Status.TRAIN) // documents
            causes.append(f"{plural(quota, 'token')} of {source.name}, whose documents have {mean_length:,} on average")
    raise RefusedError(
        f"{subject} would have no document. It takes only whole ones, and has room for "
        f"{', and '.join(causes) or 'no token of any source'}.",
        f"{remedy} Nothing was replaced.",
    )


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
