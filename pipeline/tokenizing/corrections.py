"""Where we read or frame a corpus otherwise than the first release did. No row of its outputs changes in silence."""

from pipeline.corpus.listing import Listing
from pipeline.errors import RefusedError, some
from pipeline.stats.model import Stats
from pipeline.store.recipe import Recipe
from pipeline.store.snapshot import STATS, Snapshot
from pipeline.tokenizer.framing import Framing

_REBUILD = "Replace the rows with output.rebuild=true, which reuses the parts that stay the same"


def _is_first_release(snapshot: Snapshot) -> bool:
    return snapshot.manifest.encoder is None


def refuse_new_readings(previous: Snapshot | None, listing: Listing) -> None:
    if previous is None or not _is_first_release(previous):
        return
    manifest, listed = previous.manifest, {shard.source for shard in listing.shards}
    published = {source.path for source in manifest.sources}
    changes = [
        f"{source} {'was read as text' if source in published else 'was passed over'}, and is now read as {change.now}"
        if source in listed
        else f"{source} was read, and is now passed over as {change.now}"
        for source, change in listing.new_readings.items()
        if source in published or (source in listed and change.before in manifest.passed_over)
    ]
    if changes:
        raise RefusedError(
            f"The rows of {previous.storage.root} would change with this release: {some(changes, 3)}.",
            f"{_REBUILD}, or leave these files out with corpus.exclude.",
        )


def kept_recipe(previous: Snapshot | None, recipe: Recipe, framing: Framing, *, rebuild: bool) -> Recipe:
    """The output's own recipe, if it differs only by a correction of the framing that touches none of its rows."""
    earlier = Recipe(recipe.entries | {"framing": framing.as_first_released().describe()})
    if previous is None or earlier == recipe or previous.manifest.recipe != earlier:
        return recipe
    if not _is_first_release(previous):
        return earlier
    stats = previous.read_json(STATS, Stats) if previous.has(STATS) else None
    own_eos = stats is None or any(
        token.from_text for token in stats.special_tokens if token.id == framing.pieces[-1].id
    )
    reasons = [
        *(
            ["a text that starts with BOS no longer gets a second"]
            if framing.bos_if_absent and (stats is None or stats.doubled.bos)
            else []
        ),
        *(
            ["a text that ends with the end-of-turn token and a line break no longer gets EOS"]
            if framing.line_ends and own_eos
            else []
        ),
    ]
    if reasons and not rebuild:
        raise RefusedError(
            f"The rows of {previous.storage.root} would change with this release: {'; '.join(reasons)}.",
            f"{_REBUILD}.",
        )
    return recipe if reasons else earlier
