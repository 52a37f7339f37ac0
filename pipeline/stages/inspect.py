"""The commands that look at a result."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from pipeline.config import MARKER, Config, TaskConfig
from pipeline.config.checks import check, required
from pipeline.errors import BusyError, ConfigError
from pipeline.jobs.scan import Scanner
from pipeline.output.output import Output
from pipeline.output.receipts import PARTS
from pipeline.output.snapshot import REPORT, STATS, VALIDATION, Snapshot
from pipeline.progress import log
from pipeline.remote import is_url
from pipeline.report.compared import Compared, groups_of
from pipeline.report.comparison import render_comparison
from pipeline.report.html import render_report
from pipeline.rules import Validation
from pipeline.showing.packed import Pack
from pipeline.showing.search import Search
from pipeline.showing.shown import Decoder, ShowResult
from pipeline.stages.results import Comparison
from pipeline.stats.model import Stats
from pipeline.storage.storage import write


def show(config: Config) -> ShowResult:
    """Print documents of an output or, with `show.index`, one row of a pack. `output.dir` may name the pack too."""
    check(config)
    options = config.show
    root = config.output.dir
    is_pack = bool(root) and Pack.is_at(str(root))
    if options.index is not None and is_pack:
        return Pack.open(str(root), "output.dir", config.snapshot).show(options.split, options.index, None)
    if options.index is not None:
        pack = Pack.open(required(config.pack.dir, "pack.dir"), "pack.dir", config.snapshot)
        return pack.show(options.split, options.index, root)
    if is_pack or (config.pack.dir and not root):
        raise ConfigError("show.index is not set.", "Add the number of a packed row, such as show.index=0.")
    snapshot = Output(config.output.dir).snapshot(config.snapshot)
    decoder = Decoder.of(snapshot)
    scanner = Scanner.of(snapshot.storage, replace(config, task=TaskConfig()))
    documents = list(map(decoder.fill_in, Search(snapshot, decoder, options).documents(scanner)))
    if len(documents) == options.limit:
        log.info("the search stopped at show.limit=%d", options.limit)
    return ShowResult(dir=snapshot.storage.root, snapshot=snapshot.number, documents=documents)


def statistics(config: Config) -> dict[str, Any]:
    """The JSON of stats.json. Writes report.html where it is missing or out of date."""
    check(config)
    output = Output(config.output.dir)
    snapshot = output.snapshot(config.snapshot)
    storage = output.storage
    page = render_report(
        snapshot.read_json(STATS, Stats), snapshot.manifest, snapshot.read_json(VALIDATION, Validation), storage
    )

    def stale() -> list[str]:
        top = [REPORT] if snapshot.number == output.head().current else []
        return [path for path in (f"{snapshot.folder}/{REPORT}", *top) if storage.read(path) != page]

    if stale():
        try:
            with storage.exclusive(), storage.working():
                for path in stale():
                    write(storage, path, page)
        except (BusyError, PermissionError) as error:
            log.warning("%s was not rewritten: %s", REPORT, str(error).splitlines()[0])
    return snapshot.read_json(STATS, dict)


def compare(config: Config) -> Comparison:
    """Compare `compare.dirs`. A local folder of outputs, as a multirun leaves, stands for all of them."""
    check(config)
    roots = [root for given in config.compare.dirs or filter(None, [config.output.dir]) for root in _outputs_in(given)]
    if not roots:
        raise ConfigError("There is nothing to compare.", "Name the outputs: tokenmill compare OUT1 OUT2")
    by = config.compare.by
    page = config.compare.report
    rows = [_figures(Output(root, "compare.dirs").snapshot(), by) for root in roots]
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
