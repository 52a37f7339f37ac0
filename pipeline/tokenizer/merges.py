"""A BPE model's merges. They stay JSON, since as Python objects a large vocabulary's would take 100 MB."""

from functools import cached_property

import msgspec


class Merges:
    def __init__(self, stored: object) -> None:
        self._json = stored if isinstance(stored, msgspec.Raw) else msgspec.json.encode(stored or [])

    def _decoded(self) -> list[str | tuple[str, str]]:
        return msgspec.json.decode(self._json, type=list[str | tuple[str, str]])

    def pairs(self) -> list[tuple[str, ...]]:
        """Old files write a merge as one string, with a space between its halves."""
        return [tuple(merge.split(" ")) if isinstance(merge, str) else merge for merge in self._decoded()]

    @cached_property
    def _summary(self) -> tuple[msgspec.Raw, bool]:
        spaced = [merge if isinstance(merge, str) else " ".join(merge) for merge in self._decoded()]
        return msgspec.Raw(msgspec.json.encode(spaced)), len(set(spaced)) < len(spaced)

    @property
    def spaced(self) -> msgspec.Raw:
        """The JSON of the merges in the old form, whichever the file has."""
        return self._summary[0]

    @property
    def has_repeats(self) -> bool:
        return self._summary[1]
