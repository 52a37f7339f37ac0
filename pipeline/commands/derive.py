"""The commands `select`, `pack` and `export`, which choose among tokenized documents and write a folder of their own.

Such a folder is called *derived*, since it is made from outputs, which stay as they are. All three take the same steps:

1. Put the keys into a `Request`, and make the job for it. That opens the snapshots that the documents come from.
2. Check that those snapshots obey any keys of `run` that were given here too, such as `corpus.blocklist`. One config
   file may serve every command, and its user would otherwise believe that such a key had been applied.
3. Run the job with the chosen executor. The jobs themselves are in `pipeline.selection` and `pipeline.write`.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from pipeline.build.part_search import PartSearch
from pipeline.build.takedowns import Takedowns
from pipeline.build.tokenizer import load_tokenizer
from pipeline.config import Config, ExecutorConfig, PackConfig, TaskConfig
from pipeline.config.checks import check, required
from pipeline.errors import ConfigError, some
from pipeline.execution.executors import choose_executor
from pipeline.execution.runner import Submission, run_job
from pipeline.execution.scan import Scanner
from pipeline.output.derived import DerivedFolder
from pipeline.output.snapshot import Snapshot
from pipeline.read.blocklist import Blocklist
from pipeline.read.listing.names import matches_within
from pipeline.selection.figures import Removed, RuleFigures, SelectFigures, SourceFigures, StageFigures
from pipeline.selection.filters.benchmarks import BenchmarkFigures
from pipeline.selection.job import DerivedJob, DerivedResult, Request
from pipeline.selection.removed import SelectJob
from pipeline.selection.sources import Sources
from pipeline.storage.storage import Scratch
from pipeline.tokenizer.export import NEW_TOKENS
from pipeline.version import FORMAT_VERSION
from pipeline.write.export import ExportFigures, ExportJob
from pipeline.write.pack import PackFigures, PackJob


class SelectResult(msgspec.Struct, frozen=True, kw_only=True):
    """What `select` would take of each source, and what it would leave out.

    With the status "share_done" or "submitted", other processes are still to finish the job, and the figures are empty.
    """

    format_version: int = FORMAT_VERSION
    sources: list[SourceFigures]
    removed: Removed
    benchmarks: list[BenchmarkFigures]
    rules: list[RuleFigures]
    stages: list[StageFigures]
    dir: str | None  # None if `select.dir` was not given. The status is then "counted".
    status: Literal["counted", "published", "unchanged", "share_done", "submitted"]
    made: int  # the number of tasks that were run
    submission: Submission | None  # the Slurm jobs, with the status "submitted"


def select(config: Config) -> SelectResult:
    """Say which documents `pack` and `export` would take. With `select.dir`, also list and report those left out."""
    check(config)
    folder = config.select.dir
    result = _select_into(folder, config) if folder else _count_in_temporary_folder(config)
    figures = msgspec.convert(result.figures, SelectFigures)
    return SelectResult(
        dir=result.dir if folder else None,
        status=result.status if folder else "counted",
        made=result.made,
        submission=result.submission,
        **msgspec.structs.asdict(figures),
    )


def pack(config: Config) -> DerivedResult:
    """Arrange the selected documents into training rows, in `pack.dir`."""
    check(config)
    folder = DerivedFolder(required(config.pack.dir, "pack.dir"), "pack", PackFigures)
    return _run_derived_job(PackJob(folder, _request(config, pack=config.pack)), config)


def export(config: Config) -> DerivedResult:
    """Write the selected documents in a trainer's own file format, in `export.dir`."""
    check(config)
    folder = DerivedFolder(required(config.export.dir, "export.dir"), "export", ExportFigures)
    return _run_derived_job(ExportJob(folder, _request(config, pack=None), config.export), config)


def _select_into(location: str, config: Config) -> DerivedResult:
    folder = DerivedFolder(location, "select", SelectFigures)
    # `pack` also leaves out conversations that exceed a row. `select` does the same only if it is given a `pack` key.
    has_pack_keys = config.pack != PackConfig()
    request = _request(config, pack=config.pack if has_pack_keys else None)
    return _run_derived_job(SelectJob(folder, request, explains=bool(config.select.dir)), config)


def _count_in_temporary_folder(config: Config) -> DerivedResult:
    """Run a selection only for its counts. Other machines cannot see the folder, so the work is all done here."""
    local_config = replace(config, executor=ExecutorConfig(), task=TaskConfig())
    scratch = Scratch(Path(tempfile.gettempdir()))
    # This deletes the folder afterwards, and also any that a killed `select` has left.
    with scratch.swept():
        return _select_into(tempfile.mkdtemp(prefix=scratch.prefix()), local_config)


def _request(config: Config, pack: PackConfig | None) -> Request:
    if config.snapshot is not None and any(source.snapshot is None for source in config.mix.sources.values()):
        raise ConfigError(
            f"snapshot={config.snapshot} does not say which source of the mix it is for.",
            "Give it as mix.sources.NAME.snapshot.",
        )
    # A job ends by deleting its folder's old snapshots, as `gc` would, so it obeys the keys that forbid deleting.
    is_dry_run = config.gc.dry_run or config.purge.dry_run
    return Request(
        output=config.output.dir,
        snapshot=config.snapshot,
        select=config.select,
        mix=config.mix,
        keep=None if is_dry_run else config.gc.keep,  # With None, no old snapshot is deleted.
        pack=pack,
    )


def _run_derived_job(job: DerivedJob[Any], config: Config) -> DerivedResult:
    executor = choose_executor(config.executor, config.task, config.workers)
    _refuse_blocked(job.spec.sources, config)
    for source in job.spec.sources.inputs:
        _refuse_unapplied(source.snapshot, config)
    return run_job(job.storage, job.start, executor)


def _refuse_blocked(sources: Sources, config: Config) -> None:
    """Refuse a source that still holds a document of `corpus.blocklist`. Only `run` and `purge` can remove those."""
    blocklist = Blocklist.read(config.corpus.blocklist)
    for source in sources.inputs:
        snapshot = source.snapshot
        if snapshot.manifest.blocklist_digest == blocklist.digest:
            continue
        search = PartSearch(Scanner.of(snapshot.storage, config))
        if any(part.named for part in search.search(Takedowns(blocklist), snapshot.manifest.parts).values()):
            raise ConfigError(
                f"Snapshot {snapshot.number} of {snapshot.storage.root} holds documents that corpus.blocklist lists.",
                "Give the list to `tokenmill run` or `tokenmill purge` first.",
            )


def _refuse_unapplied(snapshot: Snapshot, config: Config) -> None:
    """Refuse a snapshot that was not made with the given masking, dropping of lines, exclusions or tokenizer."""
    manifest = snapshot.manifest
    corpus = config.corpus
    unmasked = [kind for kind in corpus.mask if f"corpus.mask_with.{kind}" not in manifest.recipe.entries]
    excluded = [file.path for file in manifest.sources if matches_within(corpus.exclude, file.path)]
    if unmasked:
        fault = f"was made without corpus.mask={some(unmasked)}"
    elif corpus.drop_lines is not None and corpus.drop_lines != manifest.recipe.entries.get("corpus.drop_lines"):
        fault = f"was made without corpus.drop_lines={corpus.drop_lines}"
    elif excluded:
        fault = f"holds files that corpus.exclude leaves out: {some(excluded, 3)}"
    elif _is_other_tokenizer(snapshot, config):
        fault = f"was made with {manifest.tokenizer.origin}, which is not tokenizer.path={config.tokenizer.path}"
    else:
        return
    raise ConfigError(
        f"Snapshot {snapshot.number} of {snapshot.storage.root} {fault}.",
        "Give that key to `tokenmill run` first, or leave it out here.",
    )


def _is_other_tokenizer(snapshot: Snapshot, config: Config) -> bool:
    """Whether `tokenizer.path` names another tokenizer than the one that the snapshot was made with."""
    if config.tokenizer.path in (None, snapshot.manifest.tokenizer.origin):
        return False
    # It may be the same one under another path. Only the vocabularies are compared, because other keys of the run may
    # have changed the special tokens.
    spec = load_tokenizer(config, for_run=False).spec
    if snapshot.has(f"tokenizer/{NEW_TOKENS}"):  # The run has appended tokens, so a subset of its entries will do.
        return not spec.model_vocab.items() <= snapshot.spec().model_vocab.items()
    return spec.has_vocabulary and spec.model_vocab != snapshot.spec().model_vocab
