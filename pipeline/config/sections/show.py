"""The keys of the `show` command."""

from dataclasses import dataclass
from functools import partial

from pipeline.config.key import Between, NoEffect, Section, key

WITHOUT_SHOW_INDEX = NoEffect(lambda config: config.show.index is None, "without show.index", commands=["show"])
_BESIDE_INDEX = NoEffect(lambda config: config.show.index is not None, "beside show.index, which chooses a packed row")

# What is sought in a corpus can be any text, so it is never read as a list or an interpolation.
_search_key = partial(key, literal=True, no_effect=[_BESIDE_INDEX])


@dataclass(kw_only=True)
class ShowConfig(Section):
    """What to [print token by token](show.md): the documents that meet every key you give, or one row of a pack."""

    READ_BY = ("show",)

    id: str | None = _search_key(None, "Finds the documents that have this id.")
    source: str | None = _search_key(None, "Finds the documents of this file, given by its path below the corpus.")
    row: int | None = _search_key(
        None, "Finds the documents at this position in their file, counted from 0.", limits=Between(0, 2**62)
    )
    unit: str | None = _search_key(
        None,
        "Searches the rows of this unit, which need not be published, in place of the snapshot's. The message of a "
        "failed gate gives the id.",
    )
    text: str | None = _search_key(None, "Finds the documents that contain this text.")
    token: str | None = _search_key(None, "Finds the documents that contain this token, given by its text or its id.")
    limit: int = _search_key(10, "The most documents to print.", limits=Between(1))
    index: int | None = key(
        None,
        "Prints this row of the pack in `pack.dir`, counted from 0, with the documents that it is made of.",
        manual="show.md#the-documents-behind-a-packed-row",
        limits=Between(0),
    )
    split: str = key(
        "train", "The split of the pack in which `show.index` counts.", literal=True, no_effect=[WITHOUT_SHOW_INDEX]
    )
