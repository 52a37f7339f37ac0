"""`show`: documents of an output, or a row of a pack, token by token."""

from itertools import islice

from pipeline.checks import check, required
from pipeline.config import Config
from pipeline.errors import ConfigError
from pipeline.progress import log
from pipeline.showing.packed import Pack
from pipeline.showing.search import Search
from pipeline.showing.shown import Decoder, ShowResult
from pipeline.store.output import Output


def show(config: Config) -> ShowResult:
    """With `show.index` it reads `pack.dir`, and otherwise `output.dir`."""
    check(config)
    options = config.show
    if options.index is not None:
        return Pack.open(required(config.pack.dir, "pack.dir")).show(options.split, options.index, config.output.dir)
    if config.pack.dir and not config.output.dir:
        raise ConfigError("show.index is not set.", "Add the number of a packed row, such as show.index=0.")
    snapshot = Output(config.output.dir).snapshot(config.snapshot)
    decoder = Decoder.of(snapshot)
    documents = [
        decoder.fill_in(found) for found in islice(Search(snapshot, decoder, options).documents(), options.limit)
    ]
    if len(documents) == options.limit:
        log.info("the search stopped at show.limit=%d", options.limit)
    return ShowResult(dir=snapshot.storage.root, snapshot=snapshot.number, documents=documents)
