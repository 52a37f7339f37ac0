"""`compare`: the headline figures of several outputs, side by side."""

import os

from pipeline.config import MARKER, Config, check
from pipeline.errors import ConfigError
from pipeline.progress import log
from pipeline.remote import is_url
from pipeline.stages.results import Comparison
from pipeline.stats.summary import headline
from pipeline.store.output import STATS, Output
from pipeline.store.parts import PARTS


def compare(config: Config) -> Comparison:
    """Compare `compare.dirs`. A local folder of outputs, as a multirun leaves, stands for all of them."""
    check(config)
    roots = [root for given in config.compare.dirs or filter(None, [config.output.dir]) for root in _outputs_in(given)]
    if not roots:
        raise ConfigError("There is nothing to compare.", "Name the outputs: tokenmill compare OUT1 OUT2")
    rows = []
    for root in roots:
        output = Output(root)
        manifest = output.manifest()
        stats = output.read_json(manifest.snapshot, STATS)
        about = {"dir": output.root, "snapshot": manifest.snapshot, "tokenizer": manifest.tokenizer.origin}
        vocabulary = {"vocabulary": stats["vocabulary"]["size"], "coverage": stats["vocabulary"]["coverage"]}
        rows.append(about | vocabulary | headline(stats))
    if len({row["text_bytes"] for row in rows}) > 1:
        log.warning("these outputs hold different text, so their token counts are not comparable")
    return Comparison(outputs=rows)


def _outputs_in(root: str) -> list[str]:
    found = []
    for folder, below, names in () if is_url(root) else os.walk(root):
        if MARKER in names:
            below.clear()
            if PARTS in os.listdir(folder):  # packed and exported folders are marked too
                found.append(folder)
    return sorted(found) or [root]
