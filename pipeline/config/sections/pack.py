"""The keys of the `pack` command."""

from dataclasses import dataclass, replace
from typing import Self

from pipeline.config.key import FRACTION, SEED, Between, NoEffect, Section, key
from pipeline.config.sections.show import WITHOUT_SHOW_INDEX

# The length of a row, where one is needed and `pack.length` is not given.
DEFAULT_LENGTH = 2048
_WITHOUT_FIM = NoEffect(lambda config: not config.pack.fim_rate, "without pack.fim_rate")


@dataclass(kw_only=True)
class PackConfig(Section):
    """How the selected documents are [arranged into packed rows](training.md#packed-rows) for a trainer."""

    READ_BY = ("pack",)

    dir: str | None = key(
        None,
        "The folder of the pack, on disk or as an `s3://` URL.",
        read_by=["pack", "verify", "show", "purge", "gc", "pin", "unpin"],
        no_effect=[WITHOUT_SHOW_INDEX],
        known_as=["pack.path"],
        alternative="export.dir",
    )
    length: int | None = key(
        None,
        "The largest number of tokens in a packed row, which is the sequence length that you train with.",
        manual="training.md#the-length-of-a-row",
        default_text="2048, but no limit if the strategy is `none` and the layout is not `labels`",
        limits=Between(1, 2**24),
        read_by=["pack", "select"],
        known_as=["seq_len", "seq_length", "max_length"],
    )
    strategy: str = key(
        "auto",
        "How documents are placed in packed rows. `concat` joins the documents, and cuts wherever a packed row is "
        "full. `best_fit` fills packed rows with whole documents where it can. `none` gives each document a packed "
        "row of its own. `auto` takes `concat` for text, `best_fit` for conversations, and `none` for preference "
        "pairs and for the `labels` layout.",
        choices=["auto", "concat", "best_fit", "none"],
        read_by=["pack", "select"],
    )
    too_long: str = key(
        "refuse",
        "What happens to conversations and preference pairs that are longer than a packed row. `drop` leaves them "
        "out, and `turns` keeps the turns of a conversation that fit. `refuse` leaves them out too, but fails if "
        "they are over 1% of the output or of any mix source.",
        choices=["refuse", "drop", "turns"],
        read_by=["pack", "select"],
        no_effect=[
            NoEffect(lambda config: config.pack.strategy == "concat", "with pack.strategy=concat"),
            NoEffect(
                lambda config: config.pack.resolved("best_fit").length is None,
                "with pack.strategy=none, unless pack.length is given",
            ),
        ],
    )
    layout: str = key(
        "trl",
        "The columns to write. `trl` suits transformers and TRL, `labels` suits axolotl and LLaMA-Factory, and "
        "`reward` suits TRL's RewardTrainer.",
        manual="training.md#layouts",
        choices=["trl", "labels", "reward"],
        read_by=["pack", "select"],
    )
    drop_last: bool = key(
        False, "If true, and the strategy is `concat`, the last packed row is left out unless it is full."
    )
    pad: bool = key(False, "If true, packed rows that are shorter than `pack.length` are padded to that length.")
    pad_id: int | None = key(
        None,
        "The token id to pad with.",
        default_text="the tokenizer's pad token, or else EOS",
        limits=Between(0),
        no_effect=[NoEffect(lambda config: not config.pack.pad, "without pack.pad=true")],
    )
    shuffle: bool = key(True, "Whether the documents are shuffled, across the whole corpus, before they are packed.")
    seed: int = key(
        0,
        "The random seed of the shuffle, and of fill-in-the-middle.",
        limits=SEED,
        no_effect=[
            NoEffect(lambda config: not config.pack.shuffle and not config.pack.fim_rate, "with pack.shuffle=false")
        ],
        alternative="mix.seed",
    )
    fim_rate: float = key(
        0.0,
        "The share of pieces that are rearranged for fill-in-the-middle, which teaches a model to fill a gap. A "
        "piece is the part of one document that lies in one packed row.",
        manual="training.md#fill-in-the-middle",
        limits=FRACTION,
    )
    fim_spm_rate: float = key(
        0.5,
        "The share of the rearranged pieces in which the suffix comes before the prefix (SPM order).",
        limits=FRACTION,
        no_effect=[_WITHOUT_FIM],
    )
    fim_tokens: list[str] = key(
        [],
        "The three marker tokens for fill-in-the-middle, in the order `[PREFIX,SUFFIX,MIDDLE]`.",
        default_text="found in the tokenizer",
        no_effect=[_WITHOUT_FIM],
    )

    def resolved(self, usual_strategy: str) -> Self:
        """Return these keys with `strategy` and `length` decided. `usual_strategy` is the one that suits the sources.

        The length stays None only if rows may be of any length. They may not in the `labels` layout, because axolotl
        drops the rows that exceed its own limit.
        """
        strategy = self.strategy
        if strategy == "auto":
            strategy = "none" if self.layout == "labels" else usual_strategy
        needs_length = strategy != "none" or self.layout == "labels"
        return replace(self, strategy=strategy, length=self.length or (DEFAULT_LENGTH if needs_length else None))
