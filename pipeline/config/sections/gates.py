"""The keys that keep a bad delivery of data from being published."""

from dataclasses import dataclass

from pipeline.config.commands import Group
from pipeline.config.key import FRACTION, Between, NoEffect, Section, key


@dataclass(kw_only=True)
class GatesConfig(Section):
    """A [gate](unattended.md#gates) is a limit on the statistics that keeps bad data from being published.

    A run that exceeds a limit publishes nothing, but the next run reuses what it has tokenized. The value `null`
    turns a gate off.
    """

    READ_BY = (Group.TOKENIZES,)
    NO_EFFECT = (
        NoEffect(lambda config: config.task.index is not None, "beside task.index: give it to the run that publishes"),
    )

    max_damaged: float | None = key(
        0.25,
        "The largest share of damaged documents in a new or changed input file. A document counts as damaged if it "
        "has mojibake or replacement characters, or is one of many copies of the same text. The share that is usual "
        "in the file's folder is allowed on top. The gate also fails if a file that had documents has become zero "
        "bytes long. The first run into an output reports damage, but does not stop.",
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
        "The largest number of times that the text of a special token, such as `</s>`, may occur in the corpus.",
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
        "The largest relative change that a refresh may bring, where 0.2 means 20%. Each new or changed input file "
        "is compared with the earlier files of its folder, in bytes per token and in the share of whitespace tokens. "
        "The corpus as a whole may not lose more than this share of its documents or tokens.",
        limits=Between(0),
        changes_result=False,
    )
