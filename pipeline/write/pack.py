"""The pack job: selected documents as the rows of a `DatasetDict` folder."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import msgspec
import pyarrow as pa

from pipeline.config import PackConfig
from pipeline.errors import ConfigError, RefusedError, plural
from pipeline.output.derived import Files
from pipeline.output.derived.pack_files import SPLITS
from pipeline.output.manifest import TokenizerInfo, fingerprint_of
from pipeline.output.recipe import digest
from pipeline.output.snapshot import TOKENS
from pipeline.progress import log
from pipeline.selection.figures import SelectFigures
from pipeline.selection.job import DerivedJob
from pipeline.selection.seen import Seen
from pipeline.selection.select import Selection
from pipeline.selection.spec import SelectionSpec
from pipeline.stats.sources import ratio
from pipeline.storage.parts import empty_part
from pipeline.write.fim import ROOM, Infiller
from pipeline.write.order import Order, WriteTask, arrange, write_tasks
from pipeline.write.rows import Packed, Packer
from pipeline.write.tokenizer import tokenizer_digest, tokenizer_files

_SETTINGS = ("length", "strategy", "drop_last", "pad", "shuffle", "seed")


class IndexFile(msgspec.Struct, frozen=True):
    """The file that names the documents behind the next `rows` rows."""

    path: str
    rows: int


class SplitFigures(msgspec.Struct, frozen=True, kw_only=True):
    """`too_long` counts the rows of conversations that were left out, and `cuts` also those that lost their last turns.

    The tokens of both are among those `dropped`.

    `fim` counts the pieces that were rearranged, and `fim_skipped` those that were chosen and had to be left alone.
    """

    documents: int
    rows: int
    tokens: int
    padding: int
    dropped: int
    cuts: int
    fill: float
    too_long: int = 0
    fim: int = 0
    fim_skipped: int = 0


class PackFigures(SelectFigures, frozen=True, kw_only=True):
    length: int
    strategy: str
    splits: dict[str, SplitFigures]
    index: dict[str, list[IndexFile]] = msgspec.field(default_factory=dict)


class PackJob(DerivedJob[PackFigures]):
    def prepare(self) -> dict[str, Any]:
        sources = self.spec.sources
        assert self._request.pack is not None
        self._options = options = replace(self._request.pack, strategy=str(self._request.strategy(sources)))
        if options.drop_last and options.strategy != "concat":
            raise ConfigError("pack.drop_last is for pack.strategy=concat.", "No other has a single short row.")
        if options.pad and options.strategy == "none":
            raise ConfigError("pack.strategy=none gives rows of no fixed length to pad to.", "Drop pack.pad.")
        _check_shape(options, self.spec)
        self._pad_id = _pad_id(options, sources.inputs[0].snapshot.manifest.tokenizer)
        self._infiller = Infiller.of(sources, options) if options.fim_rate else None
        keys = (*_SETTINGS, "fim_rate", "fim_spm_rate", "fim_tokens") if self._infiller else _SETTINGS
        layout = {} if options.layout == PackConfig.layout else {"layout": options.layout}
        settings = {key: getattr(options, key) for key in keys} | layout
        return settings | {"pad_id": self._pad_id, "tokenizer_digest": tokenizer_digest(self.tokenizer_source())}

    def is_entry(self, name: str) -> bool:
        return name == SPLITS

    def write(self, selection: Selection) -> tuple[PackFigures, Files]:
        options = self._options
        sources = self.spec.sources
        blocks = arrange(selection, Order(options.seed if options.shuffle else None, options.length, traced=True))
        tasks = write_tasks(blocks, selection.splits)
        lengths = [stage.length for stage in self.spec.mix.stages.values()]
        packers = []
        for _, length in zip_longest(selection.splits, lengths):
            own = replace(options, length=length or options.length)
            infiller = self._infiller and replace(self._infiller, options=own)
            packers.append(Packer(self.work, blocks, own, self._pad_id, sources.vocabulary_size, infiller))
        # An infiller holds a compiled tokenizer, which forked workers can inherit.
        shares_memory = self._infiller is not None and self.work.fork
        done = self.work.map(
            "packing", tasks, partial(_pack, packers), Packed, is_last=True, shares_memory=shares_memory
        )
        # The files that list these for `datasets` are added when the pack is published.
        files: Files = dict(tokenizer_files(self.tokenizer_source()))
        figures = PackFigures(
            length=options.length,
            strategy=options.strategy,
            splits={},
            index={},
            **msgspec.structs.asdict(selection.figures()),
        )
        for split, (name, packer) in enumerate(zip(selection.splits, packers, strict=True)):
            receipts = [receipt for task, receipt in zip(tasks, done, strict=True) if task.split == split]
            figures.splits[name] = self._figures(
                receipts, selection.in_split("documents", split), packer.options.length
            )
            filled = [receipt for receipt in receipts if receipt.data]
            figures.index[name] = _add_split(files, name, filled, packer.no_rows(sources.dtypes))
            if split < selection.stages and not filled:
                raise RefusedError(
                    f"The documents of {name} fill no row of pack.length={packer.options.length}.",
                    "Lower pack.length, or drop pack.drop_last. Nothing was replaced.",
                )
        too_long = sum(map(selection.too_long, range(len(sources.inputs))), Counter[int]())
        first = figures.splits[selection.splits[0]]
        figures.splits[selection.splits[0]] = msgspec.structs.replace(
            first,
            too_long=too_long.total(),
            dropped=first.dropped + sum(counted.beyond_limit for counted in selection.counts),
            cuts=first.cuts + sum(counted.shortened for counted in selection.counts),
        )
        counted = (
            receipt.token_counts for task, receipt in zip(tasks, done, strict=True) if task.split < selection.stages
        )
        files[TOKENS] = Seen.sum_of(counted, self.work, sources.vocabulary_size).as_parquet()
        return figures, files

    def _figures(self, receipts: list[Packed], documents: int, length: int) -> SplitFigures:
        counts = sum((Counter(receipt.counts) for receipt in receipts), Counter[str]())
        room = counts["tokens"] if self._options.strategy == "none" else counts["rows"] * length
        padding = 0 if self._pad_id is None else room - counts["tokens"]
        own = {name: counts[name] for name in SplitFigures.__struct_fields__}
        return msgspec.convert(
            own | {"documents": documents, "padding": padding, "fill": ratio(counts["tokens"], room)}, SplitFigures
        )

    def warn(self, figures: PackFigures) -> None:
        super().warn(figures)
        for name, split in figures.splits.items():
            if split.too_long:
                log.warning(
                    "left out as longer than pack.length=%d: %s of conversations, which `select` lists with these keys",
                    *(figures.length, plural(split.too_long, "row")),
                )
            if self.spec.sources.unsplittable and split.cuts and figures.strategy == "concat":
                log.warning(
                    "pack.strategy=concat cuts conversations of %s across rows; best_fit keeps them whole", name
                )


def _pack(packers: list[Packer], task: WriteTask, stem: str) -> Packed:
    return packers[task.split](task, stem)


def _check_shape(options: PackConfig, spec: SelectionSpec) -> None:
    sources = spec.sources
    for reader in sources.readers:
        reader.check_pack(options)
    for name, stage in spec.mix.stages.items():
        if (length := stage.length or options.length) >= options.length:
            continue
        has_unsplittable = any(stage.weights.get(sources.inputs[number].name) for number in sources.unsplittable)
        if (sources.limit and has_unsplittable) or (options.fim_rate and length < 2 * ROOM):
            raise ConfigError(
                f"mix.stages.{name}.length={length} would cut conversations or rearranged pieces that fit pack.length.",
                "Give the shortest length as pack.length, and the longer ones to their stages.",
            )


def _add_split(files: Files, name: str, receipts: list[Packed], no_rows: pa.RecordBatch) -> list[IndexFile]:
    """With the fingerprint in their names, a pickled reader of an earlier pack cannot get these rows."""
    parts = [part for receipt in receipts for part in receipt.data]
    fingerprint = fingerprint_of([file for receipt in receipts for file in (*receipt.data, receipt.index) if file])
    data: Files = {f"data-{fingerprint}-{number:05}.arrow": part for number, part in enumerate(parts)}
    data = data or {f"data-{digest(str(no_rows.schema))[:16]}-0.arrow": empty_part(no_rows)}
    files |= {f"{name}/{path}": content for path, content in data.items()}
    index = [IndexFile(f"index/{name}-{fingerprint}-{n:05}.index", r.counts["rows"]) for n, r in enumerate(receipts)]
    files |= {entry.path: receipt.index for entry, receipt in zip(index, receipts, strict=True) if receipt.index}
    return index


def _pad_id(options: PackConfig, tokenizer: TokenizerInfo) -> int | None:
    if not options.pad:
        return None
    roles = tokenizer.role_ids
    id = options.pad_id if options.pad_id is not None else roles.get("pad", roles.get("eos"))
    if id is None or id >= tokenizer.size:
        problem = "The tokenizer has no pad or EOS token" if id is None else f"pack.pad_id={id} is not a token"
        raise ConfigError(f"{problem}.", f"Set pack.pad_id to an id below {tokenizer.size}.")
    return id
