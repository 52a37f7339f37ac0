"""`compare`: the headline figures of several outputs, side by side."""

from pathlib import Path

from pipeline.config import MARKER, Config, check
from pipeline.errors import ConfigError
from pipeline.progress import log
from pipeline.remote import is_url
from pipeline.stages.results import Comparison
from pipeline.stats.summary import headline
from pipeline.store.output import STATS, Output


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
    if is_url(root) or (Path(root) / MARKER).exists():
        return [root]
    return sorted(str(marker.parent) for marker in Path(root).glob(f"*/{MARKER}")) or [root]
