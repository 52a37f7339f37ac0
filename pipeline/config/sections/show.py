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
    """What to [print token by token](show.md): the documents that match every key you give, or one packed row."""

    READ_BY = ("show",)

    id: str | None = _search_key(None, "Finds the documents that have this record id.")
    source: str | None = _search_key(
        None, "Finds the documents of this input file. Give its path relative to the corpus's folder."
    )
    row: int | None = _search_key(
        None,
        "Finds the documents whose record is at this position in its input file, counted from 0.",
        limits=Between(0, 2**62),
    )
    unit: str | None = _search_key(
        None,
        "Searches one unit of work in place of the snapshot, so that you can look at documents that a gate kept from "
        "being published. The gate's message prints the whole command.",
    )
    text: str | None = _search_key(None, "Finds the documents that contain this text.")
    token: str | None = _search_key(
        None, "Finds the documents that contain this token. Give the token's text or its token id."
    )
    limit: int = _search_key(10, "The largest number of documents to print.", limits=Between(1))
    index: int | None = key(
        None,
        "The number of a packed row in `pack.dir`, counted from 0. That packed row is printed, with the documents "
        "that it is made of.",
        manual="show.md#the-documents-behind-a-packed-row",
        limits=Between(0),
    )
    split: str = key(
        "train",
        "The split of the pack from which `show.index` takes its packed row.",
        literal=True,
        no_effect=[WITHOUT_SHOW_INDEX],
    )
