"""The commands `show`, `stats` and `compare`, which look at what has been published.

They need neither the corpus nor the original tokenizer, since a snapshot has its own copy of the tokenizer and its
statistics. They change no data. The only files that they write are HTML reports.

The exception is `compare` with `compare.tokenizers`, which reads a sample of a corpus. `comparing/` does that.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from pipeline.build.history import History, published_run
from pipeline.commands.comparing.candidates import compare_candidates
from pipeline.commands.comparing.sample import BY_SCRIPT
from pipeline.commands.results import Comparison
from pipeline.commands.showing.packed import Pack
from pipeline.commands.showing.search import Search
from pipeline.commands.showing.shown import Decoder, ShowResult
from pipeline.config import MARKER, Config, TaskConfig
from pipeline.config.checks import check, required
from pipeline.errors import BusyError, ConfigError
from pipeline.execution.scan import Scanner
from pipeline.output.output import Output
from pipeline.output.receipts import PARTS
from pipeline.output.snapshot import REPORT, STATS, VALIDATION, Snapshot
from pipeline.output.store import split_snapshot_folder
from pipeline.progress import log
from pipeline.remote import is_url
from pipeline.report.compared import Compared, groups_of, rank
from pipeline.report.comparison import render_comparison
from pipeline.report.html import render_report
from pipeline.stats.model import Stats
from pipeline.storage.storage import location_of, write
from pipeline.validation import Validation


def show(config: Config) -> ShowResult:
    """Find documents of an output or, with `show.index`, one row of a pack. `output.dir` may name the pack too."""
    check(config)
    root = config.output.dir
    root_is_pack = bool(root) and Pack.is_at(str(root))
    index = config.show.index
    if index is None:
        if root_is_pack or (config.pack.dir and not root):
            raise ConfigError("show.index is not set.", "Add the number of a packed row, such as show.index=0.")
        return _find_documents(config)

    if root_is_pack:
        return Pack.open(str(root), "output.dir", config.snapshot).show(config.show.split, index, None)
    # Here `output.dir`, if it is given, says where the pack's output has moved to.
    pack = Pack.open(required(config.pack.dir, "pack.dir"), "pack.dir", config.snapshot)
    return pack.show(config.show.split, index, root)


def _find_documents(config: Config) -> ShowResult:
    snapshot = Output(config.output.dir).snapshot(config.snapshot)
    decoder = Decoder.of(snapshot)
    # A search must give its answer here, so it is never just one share of the work.
    scanner = Scanner.of(snapshot.storage, replace(config, task=TaskConfig()))
    found = Search(snapshot, decoder, config.show).documents(scanner)
    documents = [decoder.fill_in(document) for document in found]
    if len(documents) == config.show.limit:
        log.info("The search stopped at show.limit=%d. More documents may match.", config.show.limit)
    return ShowResult(dir=snapshot.storage.root, snapshot=snapshot.number, documents=documents)


def statistics(config: Config) -> dict[str, Any]:
    """Return the content of a snapshot's stats.json, and bring its report.html up to date."""
    check(config)
    output = Output(config.output.dir)
    snapshot = output.snapshot(config.snapshot)
    _update_report(output, snapshot)
    return snapshot.read_json(STATS, dict)


def _update_report(output: Output, snapshot: Snapshot) -> None:
    """Write the report again if it is missing, or differs from what this release would write.

    The lock is taken only in that case, so that `stats` works on a read-only output and beside a running job.
    """
    storage = output.storage
    stats = snapshot.read_json(STATS, Stats)
    validation = snapshot.read_json(VALIDATION, Validation)
    history = History(storage, output.head()).ending_with(published_run(stats, snapshot.manifest))
    page = render_report(stats, snapshot.manifest, validation, storage, history)

    def outdated_paths() -> list[str]:
        paths = [f"{snapshot.folder}/{REPORT}"]
        if snapshot.number == output.head().current:
            paths.append(REPORT)  # The current snapshot's report is also at the top of the output.
        return [path for path in paths if storage.read(path) != page]

    if not outdated_paths():
        return
    try:
        with storage.exclusive(), storage.working():
            # Look again under the lock, since a run may have published another snapshot meanwhile.
            for path in outdated_paths():
                write(storage, path, page)
    except (BusyError, PermissionError) as error:
        log.warning("%s could not be brought up to date: %s", REPORT, str(error).splitlines()[0])


def compare(config: Config) -> Comparison:
    """Compare the candidates of `compare.tokenizers` on a sample of the corpus, or else the figures of outputs."""
    check(config)
    options = config.compare
    # The page's name is checked first, since measuring candidates takes a while.
    page_path = _page_path(options.report) if options.report else None
    if options.tokenizers:
        columns = compare_candidates(config)
        by: str | None = options.by or BY_SCRIPT
    else:
        columns = _compare_outputs(config)
        by = options.by
    rank(columns)
    if page_path:
        page_path.parent.mkdir(parents=True, exist_ok=True)
        page_path.write_bytes(render_comparison(columns, by))
    return Comparison(outputs=msgspec.to_builtins(columns), by=by, report=options.report)


def _compare_outputs(config: Config) -> list[Compared]:
    """Collect the main figures of several outputs. A local folder of outputs, as from a sweep, stands for all."""
    given = config.compare.dirs
    if not given and config.output.dir:
        given = [config.output.dir]
    if not given:
        raise ConfigError(
            "There is nothing to compare.",
            "Give 'compare.tokenizers=[A,B]' and corpus.path, or name outputs: tokenmill compare OUT1 OUT2",
        )
    snapshots = [snapshot for location in given for snapshot in _snapshots_at(location, config.compare.snapshots)]
    outputs = [_main_figures(snapshot, config.compare.by) for snapshot in snapshots]
    # The snapshots of one output are expected to differ in their text.
    is_one_output = len({location_of(snapshot.storage) for snapshot in snapshots}) == 1
    if not is_one_output and len({output.text_bytes for output in outputs}) > 1:
        log.warning("These outputs hold different text, so their token counts are not comparable.")
    return outputs


def _snapshots_at(location: str, numbers: list[int]) -> list[Snapshot]:
    """Open the snapshots that one entry of `compare.dirs` stands for.

    A path such as `out/snapshots/3` is that snapshot. Any other stands for each output at or below it, and gives the
    snapshots with these `numbers`, or the current one if there are none.
    """
    if inside := split_snapshot_folder(location):
        root, number = inside
        return [Output(root, "compare.dirs").snapshot(number)]
    outputs = [Output(root, "compare.dirs") for root in _outputs_in(location)]
    wanted: list[int | None] = [*numbers] or [None]
    return [output.snapshot(number) for output in outputs for number in wanted]


def _outputs_in(location: str) -> list[str]:
    """Return the outputs at or below a local folder. Without any, return the folder itself, for its error."""
    if is_url(location):
        return [location]
    found = []
    for folder, subfolders, files in os.walk(location):
        if MARKER in files:
            subfolders.clear()  # Do not look inside a folder of ours.
            if PARTS in os.listdir(folder):  # Packs and exports have the marker too, but no parts/.
                found.append(folder)
    return sorted(found) or [location]


def _main_figures(snapshot: Snapshot, group_by: str | None) -> Compared:
    stats = snapshot.read_json(STATS, Stats)
    origin = snapshot.manifest.tokenizer.origin
    compared = Compared.of(stats, dir=snapshot.storage.root, snapshot=snapshot.number, tokenizer=origin)
    if group_by:
        compared.groups = groups_of(snapshot, group_by)
    return compared


def _page_path(name: str) -> Path:
    path = Path(name).expanduser()
    if is_url(name) or path.suffix.lower() != ".html" or path.is_dir():
        raise ConfigError(f"compare.report={name} is not the name of a page.", "Give a local file that ends in .html.")
    return path
