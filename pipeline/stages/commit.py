"""Once every unit is made: add up the receipts, apply the gates, and publish a snapshot."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain

import msgspec
import numpy as np
import pyarrow as pa
import tokenizers
from backports import zstd

from pipeline.config import GatesConfig
from pipeline.errors import DamagedError, some
from pipeline.progress import Progress, log
from pipeline.report.html import render_report
from pipeline.stages.build import Build
from pipeline.stages.results import RunResult
from pipeline.stats.counts import Counts, SourceCounts, Tally
from pipeline.stats.gates import check_gates, check_records
from pipeline.stats.sources import ratio, read_sources, write_sources
from pipeline.stats.summary import Stats, histogram_parquet, summarize
from pipeline.store.manifest import Changes, EngineInfo, Manifest, Source, TokenizerInfo
from pipeline.store.output import NO_ROWS, REJECTS, REPORT, SOURCES, STATS, TOKENS, VALIDATION, to_json
from pipeline.store.parts import Part, checksum_of, damage_path, parse_receipt, receipt_path, to_arrow
from pipeline.store.publish import INFO, describe_file, is_whole, mend_copies, next_number, publish, stream
from pipeline.store.recipe import digest
from pipeline.store.storage import stage, write
from pipeline.tokenizer.framing import Framed
from pipeline.version import FORMAT_VERSION, __version__

_MOST_MAPPED_FILES = 60_000


class BadReceiptsError(DamagedError):
    """Some units turned out not to be whole. They are marked, so planning again remakes them."""


@dataclass
class _Gathered:
    tally: Tally
    parts: list[Part]
    rejects: list[Part]
    engines: Counter[str]


def commit(build: Build, ids: list[str], *, made: int, all_published: bool) -> RunResult:
    """`all_published`: the current snapshot has each of these units, whole."""
    previous, tokenizer_files = build.baseline.manifest, build.spec.export()
    same = previous is not None and previous.units == ids and _same_files(build, previous, tokenizer_files)
    same = same and not build.baseline.state.lost and not _has_too_many_rejects(build)
    gathered = None if same and all_published else _gather(build, ids)
    if previous and same and (gathered is None or gathered.parts == previous.parts):
        mend_copies(build.output, previous)
        build.baseline.digests.save(build.listing.shards, only_if_costly=True)
        if build.config.gates != GatesConfig():
            check_gates(read_sources(build.output.read(previous.snapshot, SOURCES)), None, build.config.gates)
        manifest, changes = previous, Changes(0, 0, 0, len(previous.sources))
    else:
        manifest = _publish(build, ids, gathered or _gather(build, ids), tokenizer_files)
        changes = manifest.changes
    return RunResult(
        status="unchanged" if manifest is previous else "published",
        output=build.output.root,
        made=made,
        reused=max(0, len(ids) - made),
        snapshot=manifest.snapshot,
        documents=manifest.documents,
        tokens=manifest.tokens,
        changes=changes,
    )


def _same_files(build: Build, previous: Manifest, tokenizer_files: dict[str, bytes]) -> bool:
    """The recipe covers tokenizer.json. A new role or chat template changes no row, and must still be published."""
    present = {f"tokenizer/{name}": checksum_of([content]) for name, content in tokenizer_files.items()}
    saved = {name: file.checksum for name, file in previous.files.items() if name.startswith("tokenizer/")}
    ignored = {"tokenizer/tokenizer.json": ""}
    return previous.recipe == build.recipe and present | ignored == saved | ignored and is_whole(build.output, previous)


def _has_too_many_rejects(build: Build) -> bool:
    """Whether the limit has been lowered since the publish. A run must then fail as a first one would."""
    records = build.output.read_json(build.baseline.state.current or 0, STATS)["records"]
    return ratio(records["rejected"], records["read"]) > build.config.corpus.max_bad_fraction


def _gather(build: Build, ids: list[str]) -> _Gathered:
    storage, inventory = build.output.storage, build.inventory()
    gathered, broken = _Gathered(Tally(build.spec.size), [], [], Counter()), []
    with Progress("adding up", len(ids)) as progress:
        for id, receipt in zip(ids, map(parse_receipt, storage.read_many(map(receipt_path, ids))), strict=True):
            progress.advance(1)
            if receipt is not None and inventory.has_whole(id, receipt.files()):
                with suppress(ValueError, zstd.ZstdError):
                    gathered.tally.add(msgspec.json.decode(receipt.counts, type=Counts))
                    gathered.parts += receipt.parts
                    gathered.rejects += filter(None, [receipt.rejects])
                    gathered.engines[receipt.engine] += 1
                    continue
            write(storage, damage_path(id), b"")
            broken.append(receipt_path(id))
    if broken:
        raise BadReceiptsError(
            f"{build.output.root} has damaged receipts or parts: {some(broken, 3)}.", "Run again to remake them."
        )
    return gathered


def _earlier(build: Build) -> tuple[Stats | None, list[SourceCounts] | None]:
    """The previous snapshot's figures. Its sources are read only for the gate that needs them."""
    previous = build.baseline.manifest
    if previous is None or not is_whole(build.output, previous):
        return None, None
    drifts = build.config.gates.max_drift is not None
    sources = read_sources(build.output.read(previous.snapshot, SOURCES)) if drifts else None
    return build.output.read_json(previous.snapshot, STATS), sources


def _publish(build: Build, ids: list[str], gathered: _Gathered, tokenizer_files: dict[str, bytes]) -> Manifest:
    config, spec, storage, tally = build.config, build.spec, build.output.storage, gathered.tally
    shards = build.listing.shards
    sources = [tally.source(shard.source) for shard in shards]
    if shards:
        check_records(sources, tally.rejects, {s.source for s in shards if s.format == "text"}, config.corpus)
    earlier_stats, earlier_sources = _earlier(build)
    check_gates(sources, earlier_sources, config.gates)
    stats = summarize(tally, spec, config.encode.special_tokens, earlier_stats)
    contents = {
        INFO: to_json({"format_version": FORMAT_VERSION}),
        STATS: to_json(stats),
        VALIDATION: to_json(build.tokenizer.validation),
        SOURCES: write_sources(sources),
        TOKENS: histogram_parquet(tally, spec),
        **{f"tokenizer/{name}": content for name, content in tokenizer_files.items()},
        **({} if gathered.parts else {NO_ROWS: _no_rows(build)}),
    }
    staged = {name: stage(storage, content) for name, content in contents.items()}
    staged[REJECTS] = stage(storage, chain.from_iterable(stream(storage, file.path) for file in gathered.rejects))
    manifest = Manifest(
        snapshot=next_number(build.output, build.baseline.state),
        previous=build.baseline.state.current,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        fingerprint=digest([part.checksum for part in gathered.parts])[:16],
        documents=stats["documents"],
        tokens=stats["tokens"],
        changes=build.baseline.difference(build.listing).counts(),
        recipe=build.recipe,
        tokenizer=TokenizerInfo(
            spec.files.origin,
            spec.size,
            {role: id for role in spec.roles if (id := spec.role_id(role)) is not None},
            build.tokenizer.training,
        ),
        engine=_engine(build, gathered.engines),
        software={"tokenmill": __version__, "tokenizers": tokenizers.__version__, "pyarrow": pa.__version__},
        corpus=build.listing.origin,
        passed_over={reason: len(paths) for reason, paths in build.listing.passed_over.items()},
        files={name: describe_file(local) for name, local in staged.items()},
        parts=gathered.parts,
        units=ids,
        sources=[Source(shard.source, shard.size, build.baseline.digests.of(shard)) for shard in shards],
    )
    staged[REPORT] = stage(storage, render_report(stats, manifest, build.tokenizer.validation))
    build.baseline.digests.save(shards, only_if_costly=False)
    publish(build.output, build.baseline.state, manifest, staged)
    if len(manifest.parts) > _MOST_MAPPED_FILES:
        log.warning("%s parts: loading them all needs vm.max_map_count raised", f"{len(manifest.parts):,}")
    return manifest


def _engine(build: Build, used: Counter[str]) -> EngineInfo:
    engines = build.worker.engines
    if len(used) == 1 and engines.active.name not in used:
        return EngineInfo(next(iter(used)), "the parts were made by an earlier run or by other tasks", dict(used))
    return EngineInfo(engines.active.name, engines.reason, dict(used))


def _no_rows(build: Build) -> bytes:
    type_ids = None if build.config.corpus.pair_field is None else np.empty(0, np.uint8)
    nothing = Framed(np.empty(0, np.int64).astype(build.recipe["output.dtype"]), np.zeros(1, np.int64), type_ids, {})
    batch, sink = to_arrow([], nothing, build.config.corpus.keep_fields), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())
