"""`compare`: the figures of several outputs side by side, in all and by group."""

import os
from pathlib import Path

import msgspec

from pipeline.checks import check
from pipeline.config import MARKER, Config
from pipeline.errors import ConfigError
from pipeline.progress import log
from pipeline.remote import is_url
from pipeline.report.comparison import Compared, render_comparison
from pipeline.report.groups import groups_of
from pipeline.stages.results import Comparison
from pipeline.stats.model import Stats
from pipeline.store.output import Output
from pipeline.store.receipts import PARTS
from pipeline.store.snapshot import STATS, Snapshot


def compare(config: Config) -> Comparison:
    """Compare `compare.dirs`. A local folder of outputs, as a multirun leaves, stands for all of them."""
    check(config)
    roots = [root for given in config.compare.dirs or filter(None, [config.output.dir]) for root in _outputs_in(given)]
    if not roots:
        raise ConfigError("There is nothing to compare.", "Name the outputs: tokenmill compare OUT1 OUT2")
    by, page = config.compare.by, config.compare.report
    rows = [_figures(Output(root).snapshot(), by) for root in roots]
    if len({row.text_bytes for row in rows}) > 1:
        log.warning("these outputs hold different text, so their token counts are not comparable")
    if page:
        _write_page(page, render_comparison(rows, by))
    return Comparison(outputs=msgspec.to_builtins(rows), by=by, report=page)


def _write_page(name: str, page: bytes) -> None:
    path = Path(name).expanduser()
    if is_url(name) or path.suffix.lower() != ".html" or path.is_dir():
        raise ConfigError(f"compare.report={name} is not the name of a page.", "Give a local file that ends in .html.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(page)


def _figures(snapshot: Snapshot, by: str | None) -> Compared:
    stats = snapshot.read_json(STATS, Stats)
    return Compared(
        dir=snapshot.storage.root,
        snapshot=snapshot.number,
        tokenizer=snapshot.manifest.tokenizer.origin,
        vocabulary=stats.vocabulary.size,
        coverage=stats.vocabulary.coverage,
        documents_losing_text=stats.estimates.other_loss.share,
        groups=groups_of(snapshot, by) if by else [],
        **msgspec.structs.asdict(stats.headline()),
    )


def _outputs_in(root: str) -> list[str]:
    if is_url(root):
        return [root]
    found = []
    for folder, below, names in os.walk(root):
        if MARKER in names:
            below.clear()
            if PARTS in os.listdir(folder):  # packed and exported folders are marked too
                found.append(folder)
    return sorted(found) or [root]
