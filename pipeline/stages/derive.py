"""The commands that choose among the documents of outputs, and write a folder of their own."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from pipeline.config import Config, ExecutorConfig, PackConfig, TaskConfig
from pipeline.config.checks import check, required
from pipeline.corpus.blocklist import Blocklist
from pipeline.corpus.listing.names import matches_within
from pipeline.errors import ConfigError, some
from pipeline.jobs.executors import choose_executor
from pipeline.jobs.runner import run_job
from pipeline.jobs.scan import Scanner
from pipeline.output.derived import DerivedFolder
from pipeline.output.snapshot import Snapshot
from pipeline.packing.export import ExportFigures, ExportJob
from pipeline.packing.pack import PackFigures, PackJob
from pipeline.selection.figures import SelectFigures
from pipeline.selection.job import DerivedJob, DerivedResult, Request
from pipeline.selection.removed import SelectJob
from pipeline.selection.sources import Sources
from pipeline.stages.results import SelectResult
from pipeline.storage.storage import Scratch
from pipeline.tokenizing.blocklist import BlockedIdScan
from pipeline.tokenizing.tokenizer import load_tokenizer


def select(config: Config) -> SelectResult:
    """Without `select.dir` it only counts, on this machine and in a temporary folder."""
    check(config)
    if config.select.dir:
        result = _run(config, config.select.dir)
    else:
        scratch = Scratch(Path(tempfile.gettempdir()))
        with scratch.swept():
            folder = tempfile.mkdtemp(prefix=scratch.prefix())
            result = _run(replace(config, executor=ExecutorConfig(), task=TaskConfig()), folder)
    return SelectResult(
        dir=result.dir if config.select.dir else None,
        status=result.status if config.select.dir else "counted",
        made=result.made,
        submission=result.submission,
        **msgspec.structs.asdict(msgspec.convert(result.figures, SelectFigures)),
    )


def _run(config: Config, location: str) -> DerivedResult:
    folder = DerivedFolder(location, "select", SelectFigures)
    request = _request(config, None if config.pack == PackConfig() else config.pack)
    return _derive(config, SelectJob(folder, request, explains=bool(config.select.dir)))


def pack(config: Config) -> DerivedResult:
    check(config)
    folder = DerivedFolder(required(config.pack.dir, "pack.dir"), "pack", PackFigures)
    return _derive(config, PackJob(folder, _request(config, config.pack)))


def export(config: Config) -> DerivedResult:
    check(config)
    folder = DerivedFolder(required(config.export.dir, "export.dir"), "export", ExportFigures)
    return _derive(config, ExportJob(folder, _request(config, None), config.export))


def _request(config: Config, pack: PackConfig | None) -> Request:
    if config.snapshot is not None and any(source.snapshot is None for source in config.mix.sources.values()):
        raise ConfigError(
            f"snapshot={config.snapshot} does not say which source of the mix it is for.",
            "Give it as mix.sources.NAME.snapshot.",
        )
    keep = None if config.gc.dry_run or config.purge.dry_run else config.gc.keep
    return Request(config.output.dir, config.snapshot, config.select, config.mix, keep, pack)


def _derive(config: Config, job: DerivedJob[Any]) -> DerivedResult:
    executor = choose_executor(config.executor, config.task, config.workers)
    _refuse_blocked(job.spec.sources, config)
    for source in job.spec.sources.inputs:
        _refuse_unapplied(source.snapshot, config)
    return run_job(job.storage, job.start, executor)


def _refuse_blocked(sources: Sources, config: Config) -> None:
    """A blocklist acts in `run`. A selection that is given one must not pass over it in silence."""
    blocklist = Blocklist.read(config.corpus.blocklist)
    for source in sources.inputs:
        snapshot = source.snapshot
        is_applied = snapshot.manifest.blocklist_digest == blocklist.digest
        scan = BlockedIdScan(Scanner.of(snapshot.storage, config), blocklist)
        if not is_applied and scan.listed_in(snapshot.manifest.parts):
            raise ConfigError(
                f"Snapshot {snapshot.number} of {snapshot.storage.root} holds documents that corpus.blocklist lists.",
                "Give the list to `tokenmill run` or `tokenmill purge` first.",
            )


def _refuse_unapplied(snapshot: Snapshot, config: Config) -> None:
    """These keys act in `run` too. One set of keys serves both commands, so the snapshot must have obeyed them."""
    manifest = snapshot.manifest
    corpus = config.corpus
    unmasked = [kind for kind in corpus.mask if f"corpus.mask_with.{kind}" not in manifest.recipe.entries]
    excluded = [file.path for file in manifest.sources if matches_within(corpus.exclude, file.path)]
    if unmasked:
        fault = f"was made without corpus.mask={some(unmasked)}"
    elif excluded:
        fault = f"holds files that corpus.exclude leaves out: {some(excluded, 3)}"
    elif config.tokenizer.path not in (None, manifest.tokenizer.origin) and _is_other_tokenizer(snapshot, config):
        fault = f"was made with {manifest.tokenizer.origin}, which is not tokenizer.path={config.tokenizer.path}"
    else:
        return
    raise ConfigError(
        f"Snapshot {snapshot.number} of {snapshot.storage.root} {fault}.",
        "Give that key to `tokenmill run` first, or leave it out here.",
    )


def _is_other_tokenizer(snapshot: Snapshot, config: Config) -> bool:
    """Its vocabulary decides, since other keys of the run may have changed its special tokens."""
    spec = load_tokenizer(config, for_run=False).spec
    return spec.has_vocabulary and spec.model_vocab != snapshot.spec().model_vocab
