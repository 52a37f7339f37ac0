"""Keep a folder with stages on the snapshots that it was made from.

A stage takes the documents that the stages before it have left. On a refreshed output the borders between stages would
lie elsewhere, and a later stage would get documents that a model has already been trained on. So a source of such a
folder moves to another snapshot only if the user names that snapshot, or another output.

Another draw of the validation split would move the borders too. So stages that were made with a draw by token ids, the
default of earlier releases, keep that draw for as long as they stay on their snapshots.
"""

import os
from dataclasses import replace
from typing import Any

from pipeline.config import MixConfig, SelectConfig
from pipeline.errors import RefusedError
from pipeline.output.derived import DerivedManifest, Origin
from pipeline.output.output import Output
from pipeline.progress import log
from pipeline.selection.holdout_ledger import HoldoutLedger
from pipeline.selection.sources import Sources
from pipeline.selection.split import AUTO, TOKEN_IDS
from pipeline.storage.storage import location_of


def on_earlier_snapshots(mix: MixConfig, result: DerivedManifest[Any] | None, folder: str) -> MixConfig:
    """Return the mix with the snapshots of the folder's current result, for the sources that name none."""
    if result is None or not _continues_stages(mix, result):
        return mix
    sources = {}
    for name, source in mix.sources.items():
        if source.snapshot is None:
            sources[name] = replace(source, snapshot=_earlier_snapshot(name, mix, result.sources, folder))
    return replace(mix, sources=mix.sources | sources)


def with_earlier_draw(
    options: SelectConfig, mix: MixConfig, sources: Sources, result: DerivedManifest[Any] | None
) -> SelectConfig:
    """Return the options with `split_by=ids` in place of the default, if the folder's stages were drawn so."""
    if result is None or not _continues_stages(mix, result) or options.split_by != AUTO:
        return options
    earlier = HoldoutLedger.of(result, options).split
    fingerprints = {source.name: source.origin.fingerprint for source in sources.inputs}
    still_in_mix = [origin for origin in result.sources if origin.name in fingerprints]
    has_moved = any(fingerprints[origin.name] != origin.fingerprint for origin in still_in_mix)
    if earlier.fraction and earlier.by == TOKEN_IDS and not has_moved:
        return replace(options, split_by=TOKEN_IDS)
    return options


def _continues_stages(mix: MixConfig, result: DerivedManifest[Any]) -> bool:
    return bool(mix.stages) and "stages" in result.settings.get("mix", {})


def _earlier_snapshot(name: str, mix: MixConfig, origins: list[Origin], folder: str) -> int | None:
    """Return the number of the snapshot that a source stays on, or None if its output is new to the folder."""
    source = mix.sources[name]
    output = Output(source.dir, f"mix.sources.{name}.dir")
    current = output.snapshot().manifest
    kept = output.snapshots(output.published_head())
    views = [view for view, other in mix.sources.items() if other.dir == source.dir and other.snapshot is None]
    keys_to_move = " ".join(f"mix.sources.{view}.snapshot={current.snapshot}" for view in views)

    # The origin with the source's own name is tried first. A new or renamed source follows another view of its output.
    for origin in sorted(origins, key=lambda origin: origin.name != name):
        # The fingerprint also finds an output that has been moved, and tells one that was deleted and made anew.
        if origin.snapshot in kept and output.snapshot(origin.snapshot).manifest.fingerprint == origin.fingerprint:
            if current.fingerprint != origin.fingerprint:
                log.warning(
                    "%s has stages, so %s stays on snapshot %d of %s. To move it, set %s",
                    *(folder, name, origin.snapshot, output.root, keys_to_move),
                )
            return origin.snapshot
        if (current.fingerprint, current.recipe.id) == (origin.fingerprint, origin.recipe):
            return current.snapshot  # It has the same rows.
        if _is_same_folder(origin, output):
            raise RefusedError(
                f"The stages of {folder} were made from snapshot {origin.snapshot} of {output.root}, which is gone. "
                "On another snapshot, a stage may get documents that an earlier stage has been trained on.",
                f"To accept that, set {keys_to_move}. Nothing was replaced.",
            )
    return None


def _is_same_folder(origin: Origin, output: Output) -> bool:
    """Whether an origin names this output: by its absolute location, or by the path as the user wrote it."""
    if origin.location and os.path.realpath(origin.location) == os.path.realpath(location_of(output.storage)):
        return True
    return os.path.normpath(origin.output) == os.path.normpath(output.root)
