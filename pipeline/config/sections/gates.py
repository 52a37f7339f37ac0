"""The keys that keep a bad delivery of data from being published."""

from dataclasses import dataclass

from pipeline.config.commands import Group
from pipeline.config.key import FRACTION, Between, NoEffect, Section, key


@dataclass(kw_only=True)
class GatesConfig(Section):
    """A [gate](unattended.md#gates) is a limit on the statistics. `null` turns one off.

    A run that exceeds one publishes nothing, and keeps its work.
    """

    READ_BY = (Group.TOKENIZES,)
    NO_EFFECT = (
        NoEffect(lambda config: config.task.index is not None, "beside task.index: give it to the run that publishes"),
    )

    max_damaged: float | None = key(
        0.25,
        "The largest share of a new or changed file's documents, beyond what is usual in its folder, that may have "
        "mojibake or replacement characters, or be copies of one text. A file that had documents and has no bytes "
        "fails too. A first build only reports.",
        limits=FRACTION,
        changes_result=False,
    )
    max_unk_rate: float | None = key(
        None,
        "The largest share of tokens that may be the unknown token, which stands for text that the tokenizer cannot "
        "encode.",
        limits=FRACTION,
        changes_result=False,
    )
    max_special_literals: int | None = key(
        None,
        "The most times that the text of a special token, such as `</s>`, may occur in the documents.",
        limits=Between(0),
        changes_result=False,
    )
    max_whitespace_share: float | None = key(
        None,
        "The largest share of tokens that may consist of whitespace alone.",
        limits=FRACTION,
        changes_result=False,
    )
    max_drift: float | None = key(
        None,
        "The largest relative change, where 0.2 means 20%. It applies to a new or changed file's bytes per token and "
        "share of whitespace, against those of its folder, and to a fall in the corpus's documents or tokens.",
        limits=Between(0),
        changes_result=False,
    )
