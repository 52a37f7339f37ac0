"""`compare`: the headline figures of several outputs, side by side."""

import os

import msgspec

from pipeline.checks import check
from pipeline.config import MARKER, Config
from pipeline.errors import ConfigError
from pipeline.progress import log
from pipeline.remote import is_url
from pipeline.report.terminal import Compared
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
    rows = [_figures(Output(root).snapshot()) for root in roots]
    if len({row.text_bytes for row in rows}) > 1:
        log.warning("these outputs hold different text, so their token counts are not comparable")
    return Comparison(outputs=msgspec.to_builtins(rows))


def _figures(snapshot: Snapshot) -> Compared:
    stats = snapshot.read_json(STATS, Stats)
    return Compared(
        dir=snapshot.storage.root,
        snapshot=snapshot.number,
        tokenizer=snapshot.manifest.tokenizer.origin,
        vocabulary=stats.vocabulary.size,
        coverage=stats.vocabulary.coverage,
        **msgspec.structs.asdict(stats.headline()),
    )


def _outputs_in(root: str) -> list[str]:
    found = []
    for folder, below, names in () if is_url(root) else os.walk(root):
        if MARKER in names:
            below.clear()
            if PARTS in os.listdir(folder):  # packed and exported folders are marked too
                found.append(folder)
    return sorted(found) or [root]
