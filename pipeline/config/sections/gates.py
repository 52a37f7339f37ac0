"""The keys that keep a bad delivery of data from being published."""

from dataclasses import dataclass

from pipeline.config.commands import Group
from pipeline.config.key import FRACTION, Between, NoEffect, Section, key


@dataclass(kw_only=True)
class GatesConfig(Section):
    """A [gate](unattended.md#gates) is a limit on the statistics, and is off until you set it.

    A run that exceeds one publishes nothing, and keeps its work.
    """

    READ_BY = (Group.TOKENIZES,)
    NO_EFFECT = (
        NoEffect(lambda config: config.task.index is not None, "beside task.index: give it to the run that publishes"),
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
        "The largest relative change since the previous snapshot, where 0.2 means 20%. It applies to the numbers of "
        "documents and tokens, the bytes per token, and the share of whitespace.",
        limits=Between(0),
        changes_result=False,
    )
