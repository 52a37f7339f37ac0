"""The job of `pack`: write the selected documents as training rows, in a folder that `datasets` opens.

1. `prepare` checks the `pack` keys against the sources, before any work is done.
2. order.py puts each split's documents in order, and tasks make rows of them with a `Packer` from rows.py.
3. `write` names the tasks' files, adds the tokenizer and the token counts, and adds up the figures.

The base class selects the documents before that, and publishes the files afterwards.
"""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa

from pipeline.config import PackConfig
from pipeline.config.sections.pack import DEFAULT_LENGTH
from pipeline.errors import ConfigError, RefusedError, plural
from pipeline.output.columns import PAIR_PARTS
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
from pipeline.write.order import Blocks, Order, WriteTask, arrange, by_split, write_tasks
from pipeline.write.rows import Packed, Packer
from pipeline.write.tokenizer import tokenizer_digest, tokenizer_files

# The keys that every pack stores among its settings. A pack is up to date as long as those stay the same.
_STORED_KEYS = ("length", "strategy", "drop_last", "pad", "shuffle", "seed")
_FIM_KEYS = ("fim_rate", "fim_spm_rate", "fim_tokens")


class IndexFile(msgspec.Struct, frozen=True):
    """One file of a split's index, which traces rows back to documents. Each covers `rows` rows, in their order."""

    path: str
    rows: int


class SplitFigures(msgspec.Struct, frozen=True, kw_only=True):
    """What one split of a pack holds. The packs of earlier releases lack the fields that have a default."""

    documents: int
    rows: int
    # The tokens in the rows without the padding, and those of the padding.
    tokens: int
    padding: int
    # The tokens that were lost to `pack.drop_last` or `pack.too_long`.
    dropped: int
    # How often a document was cut, be it into two rows or to drop a conversation's last turns.
    cuts: int
    # The share of the rows' room that `tokens` take. With one document in a row, it is 1.
    fill: float
    # The rows of conversations or pairs that were left out because they do not fit.
    too_long: int = 0
    # The pieces that were rearranged for fill-in-the-middle, and those that were chosen but had to be left alone.
    fim: int = 0
    fim_skipped: int = 0
    # The limit on this split's rows, if there is one. A stage of a mix may have its own.
    length: int | None = None
    # The tokens in the longest row, and how many rows exceed `DEFAULT_LENGTH`. A pair counts as its longer side.
    longest: int = 0
    long_rows: int = 0


class PackFigures(SelectFigures, frozen=True, kw_only=True):
    """What a pack holds. It is stored in the manifest."""

    # It is None if rows may be of any length.
    length: int | None
    strategy: str
    layout: str = "trl"
    has_pairs: bool = False
    splits: dict[str, SplitFigures]
    index: dict[str, list[IndexFile]] = msgspec.field(default_factory=dict)


class PackJob(DerivedJob[PackFigures]):
    # `prepare` sets these, each time that the sources are opened.
    _options: PackConfig
    _pad_id: int | None
    _infiller: Infiller | None

    def prepare(self) -> dict[str, Any]:
        sources = self.spec.sources
        assert self._request.pack is not None
        self._options = options = self._request.pack.resolved(sources.pack_strategy)
        _check_strategy(options)
        for reader in sources.readers:
            reader.check_pack(options)
        _check_stage_lengths(options, self.spec)
        self._pad_id = _pad_id(options, sources.inputs[0].snapshot.manifest.tokenizer)
        self._infiller = Infiller.of(sources, options) if options.fim_rate else None
        return self._settings()

    def _settings(self) -> dict[str, Any]:
        options = self._options
        settings = {key: getattr(options, key) for key in _STORED_KEYS}
        # The other keys are stored only if they are used, so that the packs of releases without them stay up to date.
        if self._infiller:
            settings |= {key: getattr(options, key) for key in _FIM_KEYS}
        if options.layout != PackConfig.layout:
            settings["layout"] = options.layout
        return settings | {"pad_id": self._pad_id, "tokenizer_digest": tokenizer_digest(self.tokenizer_source())}

    def is_entry(self, name: str) -> bool:
        return name == SPLITS

    def write(self, selection: Selection) -> tuple[PackFigures, Files]:
        options = self._options
        sources = self.spec.sources
        seed = options.seed if options.shuffle else None
        blocks = arrange(selection, Order(seed, options.length or DEFAULT_LENGTH, traced=True))
        tasks = write_tasks(blocks, selection.splits)
        packers = [self._packer(blocks, split) for split in range(len(selection.splits))]
        # An infiller holds a compiled tokenizer, which forked workers can inherit.
        shares_memory = self._infiller is not None and self.work.fork
        done = self.work.map(
            "packing", tasks, partial(_pack, packers), Packed, is_last=True, shares_memory=shares_memory
        )
        receipts = by_split(selection.splits, tasks, done)
        # The training splits come first, one for each stage.
        training_splits = selection.splits[: selection.stages]

        # The files that list the rows for `datasets` are added when the pack is published.
        files: Files = dict(tokenizer_files(self.tokenizer_source()))
        splits = {}
        index = {}
        for split, (name, packer) in enumerate(zip(selection.splits, packers, strict=True)):
            with_rows = [receipt for receipt in receipts[name] if receipt.data]
            if name in training_splits and not with_rows:
                raise RefusedError(
                    f"The documents of {name} fill no row of pack.length={packer.options.length}.",
                    "Lower pack.length, or drop pack.drop_last. Nothing was replaced.",
                )
            splits[name] = _split_figures(packer, receipts[name], selection.in_split("documents", split))
            index[name] = _add_split(files, name, with_rows, packer.no_rows(sources.dtypes))
        splits[training_splits[0]] = _with_too_long(splits[training_splits[0]], selection)
        token_counts = (receipt.token_counts for name in training_splits for receipt in receipts[name])
        files[TOKENS] = Seen.sum_of(token_counts, self.work, sources.vocabulary_size).as_parquet()

        figures = PackFigures(
            length=options.length,
            strategy=options.strategy,
            layout=options.layout,
            has_pairs=PAIR_PARTS in sources.token_columns,
            splits=splits,
            index=index,
            **msgspec.structs.asdict(selection.figures()),
        )
        return figures, files

    def _packer(self, blocks: Blocks, split: int) -> Packer:
        """Return the packer of one split, which has its stage's length if that stage gives one."""
        options = self._options
        stages = list(self.spec.mix.stages.values())
        if split < len(stages) and stages[split].length:
            options = replace(options, length=stages[split].length)
        infiller = self._infiller and replace(self._infiller, options=options)
        return Packer(self.work, blocks, options, self._pad_id, self.spec.sources.vocabulary_size, infiller)

    def warn(self, figures: PackFigures) -> None:
        super().warn(figures)
        for name, split in figures.splits.items():
            if split.too_long:
                log.warning(
                    "left out as longer than pack.length=%d: %s of %s. `select` lists them, given the same `pack` keys",
                    figures.length,
                    plural(split.too_long, "row"),
                    "preference pairs" if figures.has_pairs else "conversations",
                )
            if self.spec.sources.unsplittable and split.cuts and figures.strategy == "concat":
                log.warning(
                    "pack.strategy=concat cuts conversations of %s across rows; best_fit keeps them whole", name
                )


def _pack(packers: list[Packer], task: WriteTask, prefix: str) -> Packed:
    return packers[task.split](task, prefix)


def _check_strategy(options: PackConfig) -> None:
    """Refuse keys that do not go with the strategy."""
    if options.layout == "labels" and options.strategy != "none":
        raise ConfigError(
            f"pack.layout=labels has one document in a row, and pack.strategy={options.strategy} would join several. "
            "axolotl and LLaMA-Factory would let those attend to each other.",
            "Leave out pack.strategy. To fill rows in axolotl, set its sample_packing.",
        )
    if options.drop_last and options.strategy != "concat":
        raise ConfigError(
            "pack.drop_last is for pack.strategy=concat, where only the last row is short.", "Leave out pack.drop_last."
        )
    if options.pad and options.strategy == "none":
        raise ConfigError(
            "pack.pad is not for rows with one document each, which the trainer pads batch by batch.",
            "Leave out pack.pad.",
        )


def _check_stage_lengths(options: PackConfig, spec: SelectionSpec) -> None:
    """Refuse a stage whose rows are too short for what it must keep whole.

    The selection leaves out the conversations that exceed `pack.length`, and knows nothing of a stage's own length.
    """
    sources = spec.sources
    for name, stage in spec.mix.stages.items():
        if not stage.length or (options.length and stage.length >= options.length):
            continue
        has_unsplittable = any(stage.weights.get(sources.inputs[number].name) for number in sources.unsplittable)
        if (has_unsplittable and options.strategy != "concat") or (options.fim_rate and stage.length < 2 * ROOM):
            raise ConfigError(
                f"mix.stages.{name}.length={stage.length} would cut conversations or rearranged pieces that fit "
                "pack.length.",
                "Give the shortest length as pack.length, and the longer ones to their stages.",
            )


def _split_figures(packer: Packer, receipts: list[Packed], documents: int) -> SplitFigures:
    """Add up what the tasks of one split have counted."""
    counts = sum((Counter(receipt.counts) for receipt in receipts), Counter[str]())
    length = packer.options.length
    has_fixed_rows = packer.options.strategy != "none"
    capacity = counts["rows"] * length if length and has_fixed_rows else counts["tokens"]
    return SplitFigures(
        documents=documents,
        rows=counts["rows"],
        tokens=counts["tokens"],
        padding=0 if packer.pad_id is None else capacity - counts["tokens"],
        dropped=counts["dropped"],
        cuts=counts["cuts"],
        fill=ratio(counts["tokens"], capacity),
        fim=counts["fim"],
        fim_skipped=counts["fim_skipped"],
        length=length,
        longest=max((receipt.longest for receipt in receipts), default=0),
        long_rows=counts["long_rows"],
    )


def _with_too_long(first_split: SplitFigures, selection: Selection) -> SplitFigures:
    """Add what `pack.too_long` has cost. The selection counts that for all splits together, so the first gets it."""
    source_numbers = range(len(selection.sources.inputs))
    return msgspec.structs.replace(
        first_split,
        too_long=sum(selection.too_long(number).total() for number in source_numbers),
        dropped=first_split.dropped + sum(counted.beyond_limit for counted in selection.counts),
        cuts=first_split.cuts + sum(counted.shortened for counted in selection.counts),
    )


def _add_split(files: Files, name: str, receipts: list[Packed], no_rows: pa.RecordBatch) -> list[IndexFile]:
    """Add a split's rows and its index to `files`, and return the list of the index's files.

    The names have a hash of the content in them. So a job that still holds the paths of an earlier pack, as a pickled
    dataset does, never gets these rows in their place.
    """
    parts = [part for receipt in receipts for part in receipt.data]
    fingerprint = fingerprint_of([file for receipt in receipts for file in (*receipt.data, receipt.index) if file])
    for number, part in enumerate(parts):
        files[f"{name}/data-{fingerprint}-{number:05}.arrow"] = part
    if not parts:
        files[f"{name}/data-{digest(str(no_rows.schema))[:16]}-0.arrow"] = empty_part(no_rows)
    index = []
    for number, receipt in enumerate(receipts):
        path = f"index/{name}-{fingerprint}-{number:05}.index"
        index.append(IndexFile(path, receipt.counts["rows"]))
        if receipt.index:
            files[path] = receipt.index
    return index


def _pad_id(options: PackConfig, tokenizer: TokenizerInfo) -> int | None:
    """Return the id that fills short rows, or None if they stay short."""
    if not options.pad:
        return None
    roles = tokenizer.role_ids
    pad_id = options.pad_id if options.pad_id is not None else roles.get("pad", roles.get("eos"))
    if pad_id is None or pad_id >= tokenizer.size:
        problem = "The tokenizer has no pad or EOS token" if pad_id is None else f"pack.pad_id={pad_id} is not a token"
        raise ConfigError(f"{problem}.", f"Set pack.pad_id to an id below {tokenizer.size}.")
    return pad_id
